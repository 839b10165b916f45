# See docs/monitoring.md. One job is one installation. Figures from the database are the same on each replica, hence max.
groups:
  - name: threadgate-service
    rules:
      - alert: ThreadgateDown
        expr: absent(threadgate_database_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica can be scraped.
      - alert: ThreadgateDatabaseUnreachable
        expr: threadgate_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A replica gets no answer from PostgreSQL. Run `threadgate doctor`.
      - alert: ThreadgateRequestsFailing
        expr: |
          sum by (job) (rate(threadgate_requests_total{status=~"5..", route!~"/ok|/ready|/metrics"}[5m]))
            / sum by (job) (rate(threadgate_requests_total{route!~"/ok|/ready|/metrics"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests end in a 5xx status.
      - alert: ThreadgateInternalErrors
        expr: sum by (job, event) (increase(threadgate_internal_errors_total[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: The gateway keeps failing at something. Search its log for this event.
      - alert: ThreadgateManyDenials
        expr: sum by (job) (rate(threadgate_denials_total[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over five requests a second are denied. See the `denied` log lines.
      - alert: ThreadgateWebhooksAbandoned
        expr: sum by (job) (increase(threadgate_webhooks_total{outcome="abandoned"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A webhook was given up after its last attempt.

  - name: threadgate-runs
    rules:
      - alert: ThreadgateRunsFailing
        expr: |
          sum by (job, graph) (rate(threadgate_runs_total{status=~"error|timeout"}[10m]))
            / sum by (job, graph) (rate(threadgate_runs_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of a graph's runs fail. See the `run_finished` log lines.
      - alert: ThreadgateRunsWaiting
        expr: max by (job) (threadgate_longest_wait_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Runs wait over a minute. Replicas are full, a limit holds them, or no replica has their graph.
      - alert: ThreadgateTakeovers
        expr: sum by (job) (increase(threadgate_takeovers_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A replica died, froze or lost the database while it held runs.
      - alert: ThreadgateApprovalsWaiting
        expr: max by (job) (threadgate_oldest_approval_seconds) > 3 * 86400
        labels: {severity: info}
        annotations:
          summary: An approval has been pending for over three days.

  - name: threadgate-storage
    rules:
      # PostgreSQL cannot tell how full its disk is. Change these selectors to name its volume.
      - record: threadgate:database_disk_free:ratio
        expr: |
          node_filesystem_avail_bytes{mountpoint=~"/var/lib/postgresql.*"} / node_filesystem_size_bytes
            or kubelet_volume_stats_available_bytes{persistentvolumeclaim=~".*postgres.*"}
              / kubelet_volume_stats_capacity_bytes
      - alert: ThreadgateDiskNotWatched
        expr: absent(threadgate:database_disk_free:ratio)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: No metric describes the database's disk, so the disk alerts cannot fire. Edit the rule above this one.
      - alert: ThreadgateDiskAlmostFull
        expr: threadgate:database_disk_free:ratio < 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Under 10% of the database's disk is free.
      - alert: ThreadgateDiskFillingUp
        expr: |
          threadgate:database_disk_free:ratio < 0.4
            and predict_linear(threadgate:database_disk_free:ratio[6h], 4 * 86400) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: At this rate the database's disk is full within four days.
      - alert: ThreadgateStorageGrowing
        expr: |
          max by (job) (threadgate_database_bytes) > 1.25 * max by (job) (threadgate_database_bytes offset 1d)
            and max by (job) (threadgate_database_bytes) > 1e9
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The database grew by over a quarter in a day. See which table, and check retention.
      - alert: ThreadgateSweepFailing
        expr: max by (job) (threadgate_sweep_failing) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Sweeps fail, so nothing expires. Run `threadgate sweep` to see why.
      # The wait of a day allows for THREADGATE_SWEEP_WINDOW.
      - alert: ThreadgateSweepOverdue
        expr: time() - max by (job) (threadgate_sweep_last_success_timestamp_seconds) > 3600
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: No sweep has finished for over a day.
