# Prometheus alert rules. They assume that the job which scrapes Allot's gateway is named `allot`.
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
      - alert: AllotStoreIsFilling
        expr: max(allot_bus_store_bytes / allot_bus_store_limit_bytes) > 0.75
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The bus's store is over three quarters full. Raise its limit with `allot init --max-store`, on larger disks if need be.
      - alert: AllotDiskIsFilling
        expr: min by (service) (allot_disk_free_bytes / allot_disk_size_bytes) < 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Under 15% of the disk of {{ $labels.service }} is free. The bus's store usually shares it.
      - alert: AllotReplicaIsDamaged
        expr: max(allot_log_replicas_damaged) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A replica of the log is damaged, and the others are read instead. `allot status` names it and the remedy.
      - alert: AllotBackupIsStale
        expr: time() - max(allot_last_backup_timestamp_seconds) > 3 * 3600
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: No backup has completed for hours. See `journalctl -u allot-backup` on the hosts.
      - alert: AllotCertificateExpires
        expr: min by (of) (allot_certificate_expiry_timestamp_seconds) - time() < 21 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The certificate of {{ $labels.of }} expires within three weeks. Run `allot init` again, copy the files, and reload.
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
          summary: The channel {{ $labels.channel }} is not accepting notifications. The leading control service's warnings say why.
      - alert: AllotNotificationsDropped
        expr: max by (channel) (increase(allot_notifications_dropped[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The channel {{ $labels.channel }} has lost a notification. The leading control service's warnings say why.
