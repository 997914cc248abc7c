# A sparse disk, served by a microVM of its own.
apiVersion: bulkhead.dev/v1alpha1
kind: Volume
metadata:
  name: scratch
  labels:
    tier: scratch
spec:
  size: 64Mi
