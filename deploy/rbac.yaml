# For the users of a namespace. Whoever may edit it has this too.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bulkhead-tenant
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [bulkhead.dev]
    resources: [networks, volumes, shares, machines, schedules]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bulkhead-viewer
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [bulkhead.dev]
    resources: [networks, volumes, shares, machines, schedules]
    verbs: [get, list, watch]
---
# `hosts` is no resource. The policy asks for it, and `operate` is as good as root on every node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bulkhead-operator}
rules:
  - apiGroups: [bulkhead.dev]
    resources: [tenants, repositories, images, networks, volumes, shares, machines, schedules]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [bulkhead.dev]
    resources: [hosts]
    verbs: [operate]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bulkhead-controller}
rules:
  - apiGroups: [bulkhead.dev]
    resources: [tenants, repositories, images, networks, volumes, shares, machines, schedules]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes, resourcequotas]
    verbs: [list, watch]
  - apiGroups: [bulkhead.dev]
    resources: [hosts]
    verbs: [finalize]
  - apiGroups: [bulkhead.dev]
    resources: [repositories, images, networks, volumes, shares, machines, schedules]
    verbs: [patch]
  - apiGroups: [bulkhead.dev]
    resources: [tenants/status, repositories/status, images/status, networks/status, volumes/status, shares/status, machines/status, schedules/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, delete]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [create, patch]
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [create, patch]
    resourceNames: [bulkhead]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bulkhead-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bulkhead-controller}
subjects: [{kind: ServiceAccount, name: controller, namespace: bulkhead-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: bulkhead-controller, namespace: bulkhead-system}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: bulkhead-controller, namespace: bulkhead-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bulkhead-controller}
subjects: [{kind: ServiceAccount, name: controller, namespace: bulkhead-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bulkhead-agent}
rules:
  - apiGroups: [bulkhead.dev]
    resources: [tenants, repositories, images, networks, volumes, shares, machines, schedules]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes, resourcequotas]
    verbs: [list, watch]
  - apiGroups: [bulkhead.dev]
    resources: [hosts]
    verbs: [finalize]
  - apiGroups: [bulkhead.dev]
    resources: [networks, volumes, shares, machines, schedules]
    verbs: [patch]
  - apiGroups: [bulkhead.dev]
    resources: [repositories/status, images/status, networks/status, volumes/status, shares/status, machines/status, schedules/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get]
    resourceNames: [networks.bulkhead.dev, volumes.bulkhead.dev, shares.bulkhead.dev, machines.bulkhead.dev, schedules.bulkhead.dev]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bulkhead-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bulkhead-agent}
subjects: [{kind: ServiceAccount, name: agent, namespace: bulkhead-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: bulkhead-agent, namespace: bulkhead-system}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: bulkhead-agent, namespace: bulkhead-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bulkhead-agent}
subjects: [{kind: ServiceAccount, name: agent, namespace: bulkhead-system}]
