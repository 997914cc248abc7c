# The controller and the agents. Each node with the label bulkhead.dev/node=true runs `bulkhead serve` itself.
apiVersion: v1
kind: Namespace
metadata:
  name: bulkhead-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: controller, namespace: bulkhead-system}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: agent, namespace: bulkhead-system}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: controller, namespace: bulkhead-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: bulkhead-controller}
  strategy: {type: Recreate}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bulkhead-controller}
    spec:
      serviceAccountName: controller
      priorityClassName: system-cluster-critical
      containers:
        - name: controller
          image: bulkhead-kube:0.1.0
          args: [controller]
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65535
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
# An agent only calls the daemon's socket. No tender and no VMM lives in its pod.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent, namespace: bulkhead-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: bulkhead-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bulkhead-agent}
    spec:
      serviceAccountName: agent
      priorityClassName: system-node-critical
      nodeSelector: {bulkhead.dev/node: "true"}
      tolerations: [{operator: Exists}]
      containers:
        - name: agent
          image: bulkhead-kube:0.1.0
          args: [agent]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          # The directory, since a daemon that restarts makes a new socket.
          volumeMounts: [{name: state, mountPath: /var/lib/bulkhead, readOnly: true}]
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: state
          hostPath: {path: /var/lib/bulkhead, type: Directory}
