# Each `runbook` is a section of Bulkhead's docs.
groups:
  - name: bulkhead
    rules:
      - alert: BulkheadUnreachable
        expr: up{job="bulkhead"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"
          runbook: docs/runbook.md#bulkheadunreachable
      - alert: BulkheadBackendSilent
        expr: bulkhead_component_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The backend of {{ $labels.component }} does not answer"
          runbook: docs/runbook.md#bulkheadbackendsilent
      - alert: BulkheadTenderSilent
        expr: bulkhead_heartbeat_age_seconds > 30
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "No tender of {{ $labels.component }} has run for over 30 s"
          runbook: docs/runbook.md#bulkheadtendersilent
      - alert: BulkheadComponentDown
        expr: bulkhead_component_state{state="down"} == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.component }} keeps failing, and its I/O is held"
          runbook: docs/runbook.md#bulkheadcomponentdown
      - alert: BulkheadDiskFull
        expr: bulkhead_component_state{state="disk-full"} == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The host disk of {{ $labels.component }} is full, and its writes are held"
          runbook: docs/runbook.md#bulkheaddiskfull
      - alert: BulkheadFileMissing
        expr: bulkhead_component_state{state="file-missing"} == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The image of {{ $labels.component }} is no longer at its path, and its writes are held"
          runbook: docs/runbook.md#bulkheadfilemissing
      - alert: BulkheadAwaitingImage
        expr: bulkhead_component_state{state="awaiting-image"} == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The tenant of {{ $labels.component }} waits for an image that another backend has"
          runbook: docs/runbook.md#bulkheadawaitingimage
      - alert: BulkheadRequestStuck
        expr: bulkhead_oldest_request_age_seconds > 30 unless bulkhead_requests_held > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "A request of {{ $labels.component }} has waited for over 30 s"
          runbook: docs/runbook.md#bulkheadrequeststuck
      - alert: BulkheadWritesLost
        expr: bulkhead_flush_failed == 1
        labels: {severity: critical}
        annotations:
          summary: "A flush of {{ $labels.component }} failed, so writes may be lost"
          runbook: docs/runbook.md#bulkheadwriteslost
      - alert: BulkheadRequestsFailed
        expr: increase(bulkhead_requests_failed_total{reason!="malformed"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} has failed requests"
          runbook: docs/runbook.md#bulkheadrequestsfailed
      - alert: BulkheadNoStandby
        expr: bulkhead_standby_ready == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} has no standby"
          runbook: docs/runbook.md#bulkheadnostandby
      - alert: BulkheadFrequentFaults
        expr: sum by (instance, component) (increase(bulkhead_recoveries_total{cause!~"rejuvenation|restart|upgrade|rollback"}[10m])) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} has had over 10 faults in 10 minutes"
          runbook: docs/runbook.md#bulkheadfrequentfaults
      - alert: BulkheadSlowRecovery
        expr: histogram_quantile(0.9, increase(bulkhead_stall_seconds_bucket[10m])) > 1
        labels: {severity: warning}
        annotations:
          summary: "Recoveries of {{ $labels.component }} take over a second"
          runbook: docs/runbook.md#bulkheadslowrecovery
      - alert: BulkheadShareNearlyFull
        expr: bulkhead_share_handles / bulkhead_share_handles_limit > 0.9
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The tenants of {{ $labels.component }} hold nearly all the files that they may"
          runbook: docs/runbook.md#bulkheadsharenearlyfull
      - alert: BulkheadRepositoryDown
        expr: bulkhead_repository_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The repository {{ $labels.repository }} cannot be listed"
          runbook: docs/runbook.md#bulkheadrepositorydown
      - alert: BulkheadBackupFailed
        expr: bulkhead_backup_schedule_failing == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The last backup of the schedule {{ $labels.schedule }} has failed"
          runbook: docs/runbook.md#bulkheadbackupfailed
      - alert: BulkheadBackupLate
        expr: bulkhead_backup_schedule_late == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A backup of the schedule {{ $labels.schedule }} is late"
          runbook: docs/runbook.md#bulkheadbackuplate
      - alert: BulkheadRestoreStalled
        expr: bulkhead_volume_restore_stalled == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The restore of {{ $labels.volume }} cannot get a chunk"
          runbook: docs/runbook.md#bulkheadrestorestalled
