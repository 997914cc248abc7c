# A namespace for one tenant. `bulkhead credentials issue acme` lets them in.
apiVersion: bulkhead.dev/v1alpha1
kind: Namespace
metadata:
  name: acme
spec:
  quota:
    volumes: 4
    storage: 10Gi
    networks: 1
    machines: 2
    vcpus: 4
    memory: 4Gi
