# A machine's pod chooses its node and counts it against the quota, so a tenant may not touch it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: pods.bulkhead.dev}
spec:
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: bulkhead.dev/machine, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [pods]}
  variables:
    - name: isKubernetes
      expression: >-
        request.userInfo.username.startsWith('system:kube-') ||
        request.userInfo.groups.exists(group, group in ['system:nodes', 'system:serviceaccounts:kube-system'])
  validations:
    # Kubernetes' own controllers would make one from a tenant's template.
    - expression: >-
        (variables.isKubernetes && request.operation != 'CREATE') ||
        ['finalize', 'operate'].exists(verb, authorizer.group('bulkhead.dev').resource('hosts').check(verb).allowed())
      message: only the operator may make, change or delete a machine's pod
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: pods.bulkhead.dev}
spec: {policyName: pods.bulkhead.dev, validationActions: [Deny]}
---
# A role cannot say which pods the controller may make, or what it may change in a namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: controller.bulkhead.dev}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [pods, namespaces]}
  matchConditions:
    - name: controller
      expression: request.userInfo.username == 'system:serviceaccount:bulkhead-system:controller'
  variables:
    - name: isPod
      expression: request.resource.resource == 'pods'
    - name: it
      expression: "object == null ? oldObject : object"
  validations:
    - expression: "!variables.isPod || 'bulkhead.dev/machine' in variables.it.metadata.?labels.orValue({})"
      message: the controller may touch only machines' pods
      reason: Forbidden
    - expression: >-
        !variables.isPod || object == null || (
          object.spec.?automountServiceAccountToken.orValue(true) == false &&
          !object.spec.exists(field, field in ['volumes', 'initContainers', 'hostNetwork', 'hostPID', 'hostIPC']) &&
          object.spec.containers.all(it,
            !it.exists(field, field in ['env', 'envFrom', 'ports']) &&
            it.?securityContext.?allowPrivilegeEscalation.orValue(true) == false &&
            !it.?securityContext.?capabilities.?add.hasValue()))
      message: a machine's pod has no volume, secret or privilege
      reason: Forbidden
    - expression: >-
        variables.isPod || (oldObject == null ? size(object.metadata.labels) == 1 : object.metadata.labels == oldObject.metadata.labels)
      message: the controller may not label a namespace
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: controller.bulkhead.dev}
spec: {policyName: controller.bulkhead.dev, validationActions: [Deny]}
