# Prometheus rules for longplay's workers and servers. docs/monitoring.md says what to do about each, under its name.
# They expect one job for each namespace, with a name that starts with "longplay".
groups:
  - name: longplay-workers
    rules:
      - alert: LongplayDown
        expr: up{job=~"longplay.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read the end of its log, and start it again."

      - alert: LongplayBrokerDown
        expr: longplay_broker_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach Kafka. It goes on by itself once the broker is back."

      # Then every worker with the agent is a standby or is stuck, and has no lag or watermark to report.
      - alert: LongplayAgentIdle
        expr: time() - max by (job, agent) (longplay_last_fetch_timestamp_seconds) > 600
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.agent }} agent has finished nothing for {{ $value | humanizeDuration }}. Read its worker's log."

      - alert: LongplayFallingBehind
        expr: longplay_lag_records > 1000 and deriv(longplay_lag_records[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.agent }} agent is falling behind on {{ $labels.input }}. Give it a worker of its own."

      # A healthy watermark is behind by [join] grace and a few seconds. Raise 600 if you raise that setting.
      - alert: LongplayClockBehind
        expr: longplay_clock_age_seconds > 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The clock of {{ $labels.agent }} is {{ $value | humanizeDuration }} behind. Check that intake, match and reward run, and their lag."

      # The agent reward sees a stall only when impressions close, a window later. This sees it at once.
      - alert: LongplayNoStreamEnds
        expr: |
          sum by (job) (increase(longplay_records_fetched_total{input="impressions"}[15m])) > 1000
          and sum by (job) (increase(longplay_records_fetched_total{input="stream-ends"}[15m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Impressions arrive, and no stream ends. Check what sends them: they count only within the window."

      - alert: LongplayStreamEndsStalled
        expr: longplay_alert_standing{kind="stream_ends_stalled"} == 1
        labels: {severity: critical}
        annotations:
          summary: "Stream ends have stalled, and no policy is learning. Check what sends them."

      - alert: LongplayShardBehind
        expr: longplay_alert_standing{kind="shard_behind"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A shard of the join holds back all results. longplay status names it."

      - alert: LongplayBadInput
        expr: longplay_alert_standing{kind!~"stream_ends_stalled|shard_behind"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A check is failing: {{ $labels.kind }}. The alerts topic and the dashboard say what to do."

      # A worker finds this as it starts, before any scrape has seen its counter at 0, and increase() misses that step.
      # So a counter also fires if it is above 0 in a series that is new, or in a process that is.
      - alert: LongplayDataLost
        expr: |
          increase(longplay_alerts_total{kind="data_lost"}[1h]) > 0
          or (longplay_alerts_total{kind="data_lost"} > 0 unless longplay_alerts_total offset 30m)
          or (longplay_alerts_total{kind="data_lost"} > 0 and on (job, instance) time() - process_start_time_seconds < 3600)
        labels: {severity: critical}
        annotations:
          summary: "Records or state were lost, most often to retention. The alerts topic and the dashboard say which."

      - alert: LongplayRolloutFailed
        expr: |
          increase(longplay_alerts_total{kind=~"rolled_back|rollout_harms|wrong_arm|sample_ratio_mismatch"}[1h]) > 0
          or (longplay_alerts_total{kind=~"rolled_back|rollout_harms|wrong_arm|sample_ratio_mismatch"} > 0 unless longplay_alerts_total offset 30m)
          or (longplay_alerts_total{kind=~"rolled_back|rollout_harms|wrong_arm|sample_ratio_mismatch"} > 0 and on (job, instance) time() - process_start_time_seconds < 3600)
        labels: {severity: critical}
        annotations:
          summary: "A rollout raised {{ $labels.kind }}. `longplay status` says whether its users still get the new policy."

      - alert: LongplayEventsMisread
        expr: |
          increase(longplay_alerts_total{kind=~"unknown_keys|reused_ids"}[1h]) > 0
          or (longplay_alerts_total{kind=~"unknown_keys|reused_ids"} > 0 unless longplay_alerts_total offset 30m)
          or (longplay_alerts_total{kind=~"unknown_keys|reused_ids"} > 0 and on (job, instance) time() - process_start_time_seconds < 3600)
        labels: {severity: warning}
        annotations:
          summary: "Events raised {{ $labels.kind }}: part of what they say is lost. The alerts topic and the dashboard say which."

      - alert: LongplayRegroupFailed
        expr: |
          increase(longplay_alerts_total{kind="regroup_failed"}[1h]) > 0
          or (longplay_alerts_total{kind="regroup_failed"} > 0 unless longplay_alerts_total offset 30m)
          or (longplay_alerts_total{kind="regroup_failed"} > 0 and on (job, instance) time() - process_start_time_seconds < 3600)
        labels: {severity: warning}
        annotations:
          summary: "A regrouping failed, and the old clusters stay. The alerts topic and the dashboard say why."

      - alert: LongplayDrift
        expr: |
          increase(longplay_alerts_total{kind=~".*_drift|groups_moved"}[1h]) > 0
          or (longplay_alerts_total{kind=~".*_drift|groups_moved"} > 0 unless longplay_alerts_total offset 30m)
          or (longplay_alerts_total{kind=~".*_drift|groups_moved"} > 0 and on (job, instance) time() - process_start_time_seconds < 3600)
        labels: {severity: warning}
        annotations:
          summary: "Something has changed: {{ $labels.kind }}. The alerts topic and the dashboard say what."

  - name: longplay-servers
    rules:
      - alert: LongplayPolicyNotServed
        expr: longplay_policies_not_served > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot serve a policy that it should. Its /readyz says why."

      - alert: LongplaySnapshotStale
        expr: longplay_snapshot_stale == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves a stale snapshot. Check that its policy's learning agent runs, and its lag."

      - alert: LongplayFeaturesBehind
        expr: longplay_features_behind == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} decides from an old catalogue and history. Check that the workers run, and their lag."

      - alert: LongplaySlowDecisions
        expr: histogram_quantile(0.99, sum by (job, le) (rate(longplay_decision_duration_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One decision in a hundred takes over 50 ms. Add servers, or send fewer candidates."

      - alert: LongplayUnloggedImpressions
        expr: |
          increase(longplay_unlogged_impressions_total[10m]) > 0
          or (longplay_unlogged_impressions_total > 0 unless longplay_unlogged_impressions_total offset 10m)
          or (longplay_unlogged_impressions_total > 0 and on (job, instance) time() - process_start_time_seconds < 600)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} served impressions that it could not write to Kafka. Check the broker."
