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
---
# All agents share one account. The token of an agent's pod names its node, and it may write only for that node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: agents.bulkhead.dev}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [bulkhead.dev], apiVersions: ["*"], operations: [UPDATE], resources: ["*/*"]}
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [leases]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [events]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:bulkhead-system:agent'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    - name: target
      expression: >-
        request.resource.group != 'bulkhead.dev' ? request.resource.resource :
        request.?subResource.orValue('') == 'status' ? 'status' : 'object'
    - name: before
      expression: oldObject.?status.orValue({})
    - name: after
      expression: object.?status.orValue({})
    - name: home
      expression: oldObject.?status.?placement.?node.orValue('')
  validations:
    - expression: variables.node != ''
      message: an agent needs the token of a pod on its node
      reason: Forbidden
    - expression: variables.target != 'leases' || object.metadata.name == variables.node
      message: an agent may write only its own node's lease
      reason: Forbidden
    - expression: >-
        variables.target != 'events' || [object, oldObject].all(it, it == null || (
          it.?source.?host.orValue('') == variables.node &&
          it.involvedObject.?apiVersion.orValue('').startsWith('bulkhead.dev/')))
      message: an agent may write only its own node's events
      reason: Forbidden
    - expression: variables.target != 'status' || variables.before.?placement == variables.after.?placement
      message: an agent may not change a placement
      reason: Forbidden
    # A repository, an image or a network that is copied to several nodes has an entry for each in `nodes`.
    - expression: >-
        variables.target != 'status' || variables.home == variables.node || (
          variables.home == '' && request.resource.resource in ['repositories', 'images', 'networks'] &&
          [variables.before, variables.after].all(status,
            status.all(field, field == 'nodes' || variables.before[?field] == variables.after[?field]) &&
            status.?nodes.orValue({}).all(node,
              node == variables.node || variables.before.?nodes[?node] == variables.after.?nodes[?node])))
      message: an agent may write only its own node's statuses
      reason: Forbidden
    - expression: >-
        variables.target != 'object' || (
          variables.home == variables.node && has(oldObject.metadata.deletionTimestamp) &&
          object.spec == oldObject.spec &&
          ['labels', 'annotations', 'ownerReferences'].all(field, dyn(object.metadata)[?field] == dyn(oldObject.metadata)[?field]) &&
          object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]).filter(name, name != 'bulkhead.dev/node'))
      message: an agent may only release an object that is being deleted from its own node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: agents.bulkhead.dev}
spec: {policyName: agents.bulkhead.dev, validationActions: [Deny]}
