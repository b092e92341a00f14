groups:
  - name: deepgbm
    rules:
      - alert: DeepGBMDown
        # Whatever the job's name: a target that was ours and does not answer, a role that has gone, or nothing at all.
        expr: >-
          (last_over_time(deepgbm_agent[1d]) and on (job, instance) up == 0)
          or (max by (job, model_name, role) (last_over_time(deepgbm_agent[1d])) unless max by (job, model_name, role) (deepgbm_agent))
          or absent(deepgbm_ready)
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}A learner, scorer or server does not answer."
          runbook: docs/runbook.md#deepgbmdown
      - alert: DeepGBMStalled
        expr: >-
          deepgbm_stalled == 1
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}It is held up. The cause is {{ $labels.cause }}, and /healthz says more."
          runbook: docs/runbook.md#deepgbmstalled
      - alert: DeepGBMNotReady
        expr: >-
          deepgbm_ready == 0 unless deepgbm_standby == 1
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}It runs, but handles no events."
          runbook: docs/runbook.md#deepgbmnotready
      - alert: DeepGBMFallingBehind
        expr: >-
          deepgbm_lag_records > 100000 and deriv(deepgbm_lag_records[10m]) > 0
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}The lag is large and growing."
          runbook: docs/runbook.md#deepgbmfallingbehind
      - alert: DeepGBMVersionsNotWritten
        expr: >-
          increase(deepgbm_version_write_failures_total[10m]) > 0
        labels: { severity: page }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}The model directory refuses new versions."
          runbook: docs/runbook.md#deepgbmversionsnotwritten
      - alert: DeepGBMWorseThanFrozen
        expr: >-
          {__name__=~"deepgbm_rolling_(log_loss|rmse)", model="live"} > ignoring (model) 1.05 * {__name__=~"deepgbm_rolling_(log_loss|rmse)", model="frozen"}
        for: 30m
        labels: { severity: warn }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}Learning does worse than the frozen snapshot."
          runbook: docs/runbook.md#deepgbmworsethanfrozen
      - alert: DeepGBMLossDrift
        expr: >-
          deepgbm_loss_drift_ratio > 1.5
        for: 15m
        labels: { severity: warn }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}The loss is far above its usual level."
          runbook: docs/runbook.md#deepgbmlossdrift
      - alert: DeepGBMFeatureDrift
        expr: >-
          deepgbm_feature_drift > 0.25 and deepgbm_feature_drift > 2 * avg_over_time(deepgbm_feature_drift[1d])
        for: 15m
        labels: { severity: warn }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}{{ $labels.feature }} has newly moved away from the bootstrap table."
          runbook: docs/runbook.md#deepgbmfeaturedrift
      - alert: DeepGBMRolledBack
        expr: >-
          increase(deepgbm_rollbacks_total[30m]) > 0
        labels: { severity: warn }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}The model was rolled back."
          runbook: docs/runbook.md#deepgbmrolledback
      - alert: DeepGBMDeadLetters
        expr: >-
          sum without (outcome) (rate(deepgbm_events_total{outcome=~"unusable|bad_label"}[5m])) > 0.01 * sum without (outcome) (rate(deepgbm_events_total[5m]))
        for: 10m
        labels: { severity: warn }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}More than 1% of the events are dead letters."
          runbook: docs/runbook.md#deepgbmdeadletters
      - alert: DeepGBMEventsEvicted
        expr: >-
          increase(deepgbm_events_total{outcome="evicted"}[10m]) > 0
        labels: { severity: warn }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}Events are dropped before their labels come."
          runbook: docs/runbook.md#deepgbmeventsevicted
      - alert: DeepGBMJoinFailing
        expr: >-
          deepgbm_join_failing == 1
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}Labels miss their events, so nothing is promoted."
          runbook: docs/runbook.md#deepgbmjoinfailing
      - alert: DeepGBMScorerStale
        expr: >-
          deepgbm_model_version_age_seconds > 3600 and deepgbm_live and rate(deepgbm_prediction_latency_seconds_count[10m]) > 0
        for: 10m
        labels: { severity: warn }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}A busy scorer's version is over an hour old."
          runbook: docs/runbook.md#deepgbmscorerstale
      - alert: DeepGBMServerRefusing
        expr: >-
          sum without (status) (rate(deepgbm_requests_total{status=~"5.."}[5m])) > 0.01 * sum without (status) (rate(deepgbm_requests_total[5m]))
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}More than 1% of a server's requests fail or are refused for load."
          runbook: docs/runbook.md#deepgbmserverrefusing
      - alert: DeepGBMServerSlow
        expr: >-
          histogram_quantile(0.99, rate(deepgbm_request_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: { severity: warn }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}A server's p99 delay is over 100 ms."
          runbook: docs/runbook.md#deepgbmserverslow
      - alert: DeepGBMServedEventsRefused
        expr: >-
          increase(deepgbm_outbox_events_total{outcome="refused"}[10m]) > 0
        labels: { severity: page }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}A server refuses requests, since it has no room for their events."
          runbook: docs/runbook.md#deepgbmservedeventsrefused
      - alert: DeepGBMColumnChanged
        expr: >-
          deepgbm_changed{kind=~"missing|unit|range|categories"} == 1
        for: 2m
        labels: { severity: warn }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}The column {{ $labels.column }} has changed ({{ $labels.kind }}). `deepgbm status` says how."
          runbook: docs/runbook.md#deepgbmcolumnchanged
      - alert: DeepGBMLabelsStopped
        expr: >-
          deepgbm_changed{kind="labels"} == 1
        for: 15m
        labels: { severity: warn }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}Events come, and their labels no longer do."
          runbook: docs/runbook.md#deepgbmlabelsstopped
      - alert: DeepGBMRelatedTopicBehind
        expr: >-
          deepgbm_related_state{state="current"} == 0
        for: 5m
        labels: { severity: warn }
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }}: {{ end }}The related source {{ $labels.source }} lags or is silent, and events are predicted without its latest rows."
          runbook: docs/runbook.md#deepgbmrelatedtopicbehind
