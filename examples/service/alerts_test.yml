# Each alert is quiet, fires, and is quiet again: promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="uringlog", instance="a"}', values: 1 0x3 1}
    alert_rule_test:
      - {alertname: UringlogDown, eval_time: 0m}
      - alertname: UringlogDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: "uringlog", instance: "a"}
            exp_annotations:
              summary: "a does not answer its scrapes."
      - {alertname: UringlogDown, eval_time: 5m}
  - interval: 1m
    input_series:
      - {series: 'uringlog_appends_refused{instance="a"}', values: 0 1x3 0}
    alert_rule_test:
      - {alertname: UringlogAppendsRefused, eval_time: 0m}
      - alertname: UringlogAppendsRefused
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a"}
            exp_annotations:
              summary: "The log of a cannot grow."
      - {alertname: UringlogAppendsRefused, eval_time: 5m}
  - interval: 1m
    input_series:
      - {series: 'uringlog_disk_free_bytes{instance="a"}', values: 500 50x8 500}
      - {series: 'uringlog_disk_size_bytes{instance="a"}', values: 1000x10}
    alert_rule_test:
      - {alertname: UringlogDiskLow, eval_time: 0m}
      - alertname: UringlogDiskLow
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a"}
            exp_annotations:
              summary: "Less than a tenth of the disk of a is left for the log."
      - {alertname: UringlogDiskLow, eval_time: 10m}
  - interval: 1m
    input_series:
      - {series: 'uringlog_disk_free_bytes{instance="a"}', values: 500-3x100 200x100}
      - {series: 'uringlog_disk_size_bytes{instance="a"}', values: 1000x201}
    alert_rule_test:
      - {alertname: UringlogDiskWillFill, eval_time: 20m}
      - alertname: UringlogDiskWillFill
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a"}
            exp_annotations:
              summary: "At the last hour's rate, the disk of a is full within four hours."
      - {alertname: UringlogDiskWillFill, eval_time: 200m}
  - interval: 1m
    input_series:
      - {series: 'uringlog_replication_leader{instance="a"}', values: 1 0x3 2}
    alert_rule_test:
      - {alertname: UringlogNoLeader, eval_time: 0m}
      - alertname: UringlogNoLeader
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a"}
            exp_annotations:
              summary: "a knows of no leader."
      - {alertname: UringlogNoLeader, eval_time: 5m}
  - interval: 1m
    input_series:
      - {series: 'uringlog_replication_silent_seconds{instance="a", node="2"}', values: 0.2 30+60x3 0.1}
    alert_rule_test:
      - {alertname: UringlogNodeSilent, eval_time: 0m}
      - alertname: UringlogNodeSilent
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a", node: "2"}
            exp_annotations:
              summary: "a does not hear from node 2."
      - {alertname: UringlogNodeSilent, eval_time: 5m}
  - interval: 1m
    input_series:
      - {series: 'uringlog_replication_lag_bytes{instance="a", node="2"}', values: 0 100000000x8 0}
    alert_rule_test:
      - {alertname: UringlogNodeBehind, eval_time: 0m}
      - alertname: UringlogNodeBehind
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a", node: "2"}
            exp_annotations:
              summary: "Node 2 is more than 64 MiB behind a."
      - {alertname: UringlogNodeBehind, eval_time: 10m}
  - interval: 1m
    input_series:
      - {series: 'uringlog_replication_problems{instance="a", node="2"}', values: 0 1x12 0}
      - {series: 'uringlog_replication_problems{instance="b", node="2"}', values: 1x14}
      - {series: 'uringlog_replication_role{instance="a", role="leader"}', values: 1x14}
    alert_rule_test:
      - {alertname: UringlogNodeHasProblem, eval_time: 0m}
      - alertname: UringlogNodeHasProblem
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a", node: "2"}
            exp_annotations:
              summary: "uringlog cluster status names a problem of node 2."
      - {alertname: UringlogNodeHasProblem, eval_time: 14m}
  - interval: 1m
    input_series:
      - {series: 'uringlog_group_oldest_unread_age_seconds{instance="a", group="g", topic="t"}', values: 0+60x20 0}
      - {series: 'uringlog_group_oldest_unread_age_seconds{instance="b", group="g", topic="t"}', values: 0+60x20 0}
      - {series: 'uringlog_group_oldest_unread_age_seconds{instance="a", group="g", topic="%DLQ%g"}', values: 9999x21}
    alert_rule_test:
      - {alertname: UringlogConsumerStuck, eval_time: 9m}
      - alertname: UringlogConsumerStuck
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, group: "g", topic: "t"}
            exp_annotations:
              summary: "Group g has left a message of t unread for more than ten minutes."
      - {alertname: UringlogConsumerStuck, eval_time: 21m}
  - interval: 1m
    input_series:
      - {series: 'uringlog_certificate_expiry_timestamp_seconds{file="cert.pem", subject="CN=a"}', values: 1209700x10 9999999}
    alert_rule_test:
      - {alertname: UringlogCertificateExpires, eval_time: 1m}
      - alertname: UringlogCertificateExpires
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, file: "cert.pem", subject: "CN=a"}
            exp_annotations:
              summary: "The certificate CN=a in cert.pem has less than 14 days left."
      - {alertname: UringlogCertificateExpires, eval_time: 11m}
