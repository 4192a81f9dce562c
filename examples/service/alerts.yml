# Alerts for Prometheus. docs/operating.md says what to do about each.
groups:
  - name: uringlog
    rules:
      - alert: UringlogDown
        expr: up{job="uringlog"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer its scrapes."
      - alert: UringlogAppendsRefused
        expr: uringlog_appends_refused == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The log of {{ $labels.instance }} cannot grow."
      - alert: UringlogDiskLow
        expr: uringlog_disk_free_bytes / uringlog_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Less than a tenth of the disk of {{ $labels.instance }} is left for the log."
      - alert: UringlogDiskWillFill
        expr: >-
          predict_linear(uringlog_disk_free_bytes[1h], 4 * 3600) < 0
          and uringlog_disk_free_bytes / uringlog_disk_size_bytes < 0.4
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "At the last hour's rate, the disk of {{ $labels.instance }} is full within four hours."
      - alert: UringlogNoLeader
        expr: uringlog_replication_leader == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} knows of no leader."
      - alert: UringlogNodeSilent
        expr: uringlog_replication_silent_seconds > 10
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not hear from node {{ $labels.node }}."
      - alert: UringlogNodeBehind
        expr: uringlog_replication_lag_bytes > 64 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} is more than 64 MiB behind {{ $labels.instance }}."
      - alert: UringlogNodeHasProblem
        expr: uringlog_replication_problems > 0 and on (instance) uringlog_replication_role{role="leader"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "uringlog cluster status names a problem of node {{ $labels.node }}."
      - alert: UringlogConsumerStuck
        expr: max by (job, cluster, group, topic) (uringlog_group_oldest_unread_age_seconds{topic!~"%DLQ%.*"}) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} has left a message of {{ $labels.topic }} unread for more than ten minutes."
      - alert: UringlogCertificateExpires
        expr: uringlog_certificate_expiry_timestamp_seconds - time() < 14 * 24 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The certificate {{ $labels.subject }} in {{ $labels.file }} has less than 14 days left."
