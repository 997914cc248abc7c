# For `promtool test rules`. In each test one series must fire, and the one called `well` must not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="bulkhead",instance="h"}', values: 1 0x9}
      - {series: 'up{job="bulkhead",instance="well"}', values: 1x10}
    alert_rule_test:
      - alertname: BulkheadUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, job: bulkhead}
            exp_annotations: {summary: "h does not answer scrapes", runbook: "docs/runbook.md#bulkheadunreachable"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_component_up{instance="h",component="c"}', values: 1 0x9}
      - {series: 'bulkhead_component_up{instance="h",component="well"}', values: 1x10}
    alert_rule_test:
      - alertname: BulkheadBackendSilent
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h, component: c}
            exp_annotations: {summary: "The backend of c does not answer", runbook: "docs/runbook.md#bulkheadbackendsilent"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_component_state{instance="h",component="c",state="down"}', values: 0 1x9}
      - {series: 'bulkhead_component_state{instance="h",component="well",state="down"}', values: 0x10}
    alert_rule_test:
      - alertname: BulkheadComponentDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h, component: c, state: down}
            exp_annotations: {summary: "c keeps failing, and its I/O is held", runbook: "docs/runbook.md#bulkheadcomponentdown"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_component_state{instance="h",component="c",state="disk-full"}', values: 0 1x9}
      - {series: 'bulkhead_component_state{instance="h",component="well",state="serving"}', values: 1x10}
    alert_rule_test:
      - alertname: BulkheadDiskFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h, component: c, state: disk-full}
            exp_annotations: {summary: "The host disk of c is full, and its writes are held", runbook: "docs/runbook.md#bulkheaddiskfull"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_component_state{instance="h",component="c",state="file-missing"}', values: 0 1x9}
      - {series: 'bulkhead_component_state{instance="h",component="well",state="serving"}', values: 1x10}
    alert_rule_test:
      - alertname: BulkheadFileMissing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h, component: c, state: file-missing}
            exp_annotations: {summary: "The image of c is no longer at its path, and its writes are held", runbook: "docs/runbook.md#bulkheadfilemissing"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_component_state{instance="h",component="c",state="awaiting-image"}', values: 0 1x9}
      - {series: 'bulkhead_component_state{instance="h",component="well",state="serving"}', values: 1x10}
    alert_rule_test:
      - alertname: BulkheadAwaitingImage
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h, component: c, state: awaiting-image}
            exp_annotations: {summary: "The tenant of c waits for an image that another backend has", runbook: "docs/runbook.md#bulkheadawaitingimage"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_oldest_request_age_seconds{instance="h",component="c"}', values: 0+60x10}
      - {series: 'bulkhead_requests_held{instance="h",component="c"}', values: 0x10}
      - {series: 'bulkhead_oldest_request_age_seconds{instance="h",component="well"}', values: 0+60x10}
      - {series: 'bulkhead_requests_held{instance="h",component="well"}', values: 5x10}
    alert_rule_test:
      - alertname: BulkheadRequestStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h, component: c}
            exp_annotations: {summary: "A request of c has waited for over 30 s", runbook: "docs/runbook.md#bulkheadrequeststuck"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_flush_failed{instance="h",component="c"}', values: 0 1x9}
      - {series: 'bulkhead_flush_failed{instance="h",component="well"}', values: 0x10}
    alert_rule_test:
      - alertname: BulkheadWritesLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h, component: c}
            exp_annotations: {summary: "A flush of c failed, so writes may be lost", runbook: "docs/runbook.md#bulkheadwriteslost"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_requests_failed_total{instance="h",component="c",reason="poison"}', values: 0 0 1x8}
      - {series: 'bulkhead_requests_failed_total{instance="h",component="well",reason="malformed"}', values: 0+1x10}
    alert_rule_test:
      - alertname: BulkheadRequestsFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, component: c, reason: poison}
            exp_annotations: {summary: "c has failed requests", runbook: "docs/runbook.md#bulkheadrequestsfailed"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_standby_ready{instance="h",component="c"}', values: 1 0x9}
      - {series: 'bulkhead_standby_ready{instance="h",component="well"}', values: 1 1 1 1 0 0 1x4}
    alert_rule_test:
      - alertname: BulkheadNoStandby
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, component: c}
            exp_annotations: {summary: "c has no standby", runbook: "docs/runbook.md#bulkheadnostandby"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_recoveries_total{instance="h",component="c",cause="crash"}', values: 0+3x10}
      - {series: 'bulkhead_recoveries_total{instance="h",component="well",cause="rejuvenation"}', values: 0+3x10}
    alert_rule_test:
      - alertname: BulkheadFrequentFaults
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, component: c}
            exp_annotations: {summary: "c has had over 10 faults in 10 minutes", runbook: "docs/runbook.md#bulkheadfrequentfaults"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_stall_seconds_bucket{instance="h",component="c",le="1.048576"}', values: 0x10}
      - {series: 'bulkhead_stall_seconds_bucket{instance="h",component="c",le="2.097152"}', values: 0 0 1x8}
      - {series: 'bulkhead_stall_seconds_bucket{instance="h",component="c",le="+Inf"}', values: 0 0 1x8}
      - {series: 'bulkhead_stall_seconds_bucket{instance="h",component="well",le="0.001024"}', values: 0 0 1x8}
      - {series: 'bulkhead_stall_seconds_bucket{instance="h",component="well",le="+Inf"}', values: 0 0 1x8}
    alert_rule_test:
      - alertname: BulkheadSlowRecovery
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, component: c}
            exp_annotations: {summary: "Recoveries of c take over a second", runbook: "docs/runbook.md#bulkheadslowrecovery"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_share_handles{instance="h",component="c",kind="open"}', values: 0 95x9}
      - {series: 'bulkhead_share_handles_limit{instance="h",component="c",kind="open"}', values: 100x10}
      - {series: 'bulkhead_share_handles{instance="h",component="well",kind="open"}', values: 80x10}
      - {series: 'bulkhead_share_handles_limit{instance="h",component="well",kind="open"}', values: 100x10}
    alert_rule_test:
      - alertname: BulkheadShareNearlyFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, component: c, kind: open}
            exp_annotations: {summary: "The tenants of c hold nearly all the files that they may", runbook: "docs/runbook.md#bulkheadsharenearlyfull"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_heartbeat_age_seconds{instance="h",component="c"}', values: 0+60x10}
      - {series: 'bulkhead_heartbeat_age_seconds{instance="h",component="well"}', values: 5x10}
    alert_rule_test:
      - alertname: BulkheadTenderSilent
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h, component: c}
            exp_annotations: {summary: "No tender of c has run for over 30 s", runbook: "docs/runbook.md#bulkheadtendersilent"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_repository_up{instance="h",repository="c"}', values: 0x20}
      - {series: 'bulkhead_repository_up{instance="h",repository="well"}', values: 1x20}
    alert_rule_test:
      - alertname: BulkheadRepositoryDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, repository: c}
            exp_annotations: {summary: "The repository c cannot be listed", runbook: "docs/runbook.md#bulkheadrepositorydown"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_backup_schedule_failing{instance="h",schedule="c"}', values: 1x20}
      - {series: 'bulkhead_backup_schedule_failing{instance="h",schedule="well"}', values: 0x20}
    alert_rule_test:
      - alertname: BulkheadBackupFailed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, schedule: c}
            exp_annotations: {summary: "The last backup of the schedule c has failed", runbook: "docs/runbook.md#bulkheadbackupfailed"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_backup_schedule_late{instance="h",schedule="c"}', values: 1x20}
      - {series: 'bulkhead_backup_schedule_late{instance="h",schedule="well"}', values: 0x20}
    alert_rule_test:
      - alertname: BulkheadBackupLate
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, schedule: c}
            exp_annotations: {summary: "A backup of the schedule c is late", runbook: "docs/runbook.md#bulkheadbackuplate"}
  - interval: 1m
    input_series:
      - {series: 'bulkhead_volume_restore_stalled{instance="h",volume="c"}', values: 1x20}
      - {series: 'bulkhead_volume_restore_stalled{instance="h",volume="well"}', values: 0x20}
    alert_rule_test:
      - alertname: BulkheadRestoreStalled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h, volume: c}
            exp_annotations: {summary: "The restore of c cannot get a chunk", runbook: "docs/runbook.md#bulkheadrestorestalled"}
