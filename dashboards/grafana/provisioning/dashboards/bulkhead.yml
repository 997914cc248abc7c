apiVersion: 1
providers:
  - name: bulkhead
    folder: Bulkhead
    type: file
    options:
      path: /var/lib/grafana/dashboards/bulkhead
