# A disk for a VMM that you run yourself, with a recovery policy of its own.
apiVersion: bulkhead.dev/v1alpha1
kind: Volume
metadata:
  name: external
spec:
  size: 1Gi
  cache: direct
  socket:
    path: /run/external.sock
    mode: "660"
  recovery:
    hangBudget: 50ms
    rejuvenateAfter: 6h
