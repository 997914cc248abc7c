# A scrape job for your Prometheus, whose account needs to list and watch nodes.
# Each node's daemon must serve metrics on the node's address: `bulkhead serve --metrics ADDRESS:9477`.
apiVersion: v1
kind: ConfigMap
metadata: {name: prometheus, namespace: bulkhead-system}
data:
  bulkhead.yml: |
    scrape_configs:
      - job_name: bulkhead
        kubernetes_sd_configs:
          - role: node
            selectors: [{role: node, label: bulkhead.dev/node=true}]
        relabel_configs:
          - source_labels: [__meta_kubernetes_node_address_InternalIP]
            target_label: __address__
            replacement: $1:9477
