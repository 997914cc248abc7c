global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One target for each host: `bulkhead serve --metrics`.
  - job_name: bulkhead
    static_configs:
      - targets: ["127.0.0.1:9477"]
