# Prometheus alert rules. They take the job that scrapes a gateway to be called `allot`.
groups:
  - name: allot
    rules:
      - alert: AllotUnreachable
        expr: max(up{job="allot"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway gives metrics. Its /readyz says whether the bus or the projections are missing.
      - alert: AllotHasNoLeader
        expr: max(up{job="allot"}) == 1 unless max(allot_control_leader) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No control service writes the log, so nothing is submitted or scheduled. Running work goes on.
      - alert: AllotLogIsFull
        expr: max(allot_log_full) == 1
        labels: {severity: critical}
        annotations:
          summary: The bus has no room for the log, so every command is refused. Running work goes on. Make room on its disk.
      - alert: AllotCommitsAreSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(allot_commit_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Commits take over half a second. Check the disks of the bus.
      - alert: AllotSchedulingIsSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(allot_scheduling_pass_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Scheduling passes take over a second, and every command waits for them.
      - alert: AllotCommandsPileUp
        expr: max(allot_command_queue_depth) > 2048
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The command queue is over half full. When it is full, commands are refused as busy.
      - alert: AllotProjectionLags
        expr: max by (service, projection) (allot_projection_lag_commits) > 100
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.projection }} projection of {{ $labels.service }} is behind the log, or has stopped. See its output.
      - alert: AllotApiFails
        expr: sum(rate(allot_api_request_seconds_count{status="5xx"}[5m])) / sum(rate(allot_api_request_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests to the API get no answer from the services.
      - alert: AllotNodeNotReady
        expr: max by (cluster, node) (allot_node_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The agent of {{ $labels.node }} is silent. Its work will queue again.
      - alert: AllotNodeUnfit
        expr: max by (cluster, node) (allot_node_unfit) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} takes no work. `allot node describe` says why."
      - alert: AllotGpusWithheld
        expr: max by (cluster, node) (allot_node_gpus_withheld) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some GPUs of {{ $labels.node }} take no work. `allot node describe` says why.
      - alert: AllotNotificationsFailing
        expr: max by (channel) (allot_notification_failed_tries) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The channel {{ $labels.channel }} takes no notifications. The leading control service's warnings say why.
