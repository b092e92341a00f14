# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a healthy service fires nothing
    interval: 1m
    input_series:
      - { series: 'up{job="pods"}', values: 1x120 }
      - { series: 'up{job="another program"}', values: 0x120 }
      - { series: 'deepgbm_agent{job="pods", instance="replaced", role="learner"}', values: 1x50 stale }
      - { series: 'deepgbm_agent{job="pods", role="learner"}', values: _x51 1x69 }
      - { series: 'deepgbm_ready{job="pods"}', values: 0x120 }
      - { series: 'deepgbm_standby{job="pods"}', values: 1x120 }
      - { series: 'deepgbm_stalled{cause="store"}', values: 0x120 }
      - { series: 'deepgbm_live{job="scorers"}', values: 1x120 }
      - { series: 'deepgbm_lag_records', values: 900000-1000x120 }
      - { series: 'deepgbm_version_write_failures_total', values: 3x120 }
      - { series: 'deepgbm_rolling_log_loss{model="live"}', values: 0.45x120 }
      - { series: 'deepgbm_rolling_log_loss{model="frozen"}', values: 0.5x120 }
      - { series: 'deepgbm_loss_drift_ratio', values: 1.1x120 }
      - { series: 'deepgbm_feature_drift{feature="price"}', values: 0.4x120 }
      - { series: 'deepgbm_rollbacks_total', values: 1x120 }
      - { series: 'deepgbm_events_total{outcome="learned"}', values: 0+1000x120 }
      - { series: 'deepgbm_events_total{outcome="unusable"}', values: 0+1x120 }
      - { series: 'deepgbm_events_total{outcome="evicted"}', values: 0x120 }
      - { series: 'deepgbm_join_failing', values: 0x120 }
      - { series: 'deepgbm_model_version_age_seconds{job="scorers"}', values: 30x120 }
      - { series: 'deepgbm_prediction_latency_seconds_count{job="scorers"}', values: 0+1000x120 }
      - { series: 'deepgbm_requests_total{status="200"}', values: 0+1000x120 }
      - { series: 'deepgbm_requests_total{status="503"}', values: 0+1x120 }
      - { series: 'deepgbm_request_seconds_bucket{le="0.1"}', values: 0+1000x120 }
      - { series: 'deepgbm_request_seconds_bucket{le="1.0"}', values: 0+1000x120 }
      - { series: 'deepgbm_request_seconds_bucket{le="+Inf"}', values: 0+1000x120 }
      - { series: 'deepgbm_outbox_events_total{outcome="refused"}', values: 0x120 }
      - { series: 'deepgbm_changed{kind="unit", column="price"}', values: 0x120 }
      - { series: 'deepgbm_changed{kind="labels", column="bought"}', values: 0x120 }
      - { series: 'deepgbm_related_state{source="views", state="current"}', values: 1x120 }
      - { series: 'deepgbm_related_state{source="views", state="silent"}', values: 0x120 }
      - { series: 'deepgbm_changed{kind="unknown_key", column=""}', values: 1x120 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples: []
  - name: a sick one fires every alert
    interval: 1m
    input_series:
      - { series: 'up{job="pods"}', values: 1x50 0x70 }
      - { series: 'deepgbm_agent{job="pods", role="learner"}', values: 1x50 stale }
      - { series: 'deepgbm_agent{job="pods", instance="another", role="learner"}', values: 1x120 }
      - { series: 'deepgbm_stalled{cause="store"}', values: 1x120 }
      - { series: 'deepgbm_live{job="scorers"}', values: 0x120 }
      - { series: 'deepgbm_ready', values: 0x120 }
      - { series: 'deepgbm_standby', values: 0x120 }
      - { series: 'deepgbm_lag_records', values: 200000+1000x120 }
      - { series: 'deepgbm_version_write_failures_total', values: 0+1x120 }
      - { series: 'deepgbm_rolling_log_loss{model="live"}', values: 0.6x120 }
      - { series: 'deepgbm_rolling_log_loss{model="frozen"}', values: 0.5x120 }
      - { series: 'deepgbm_loss_drift_ratio', values: 2x120 }
      - { series: 'deepgbm_feature_drift{feature="price"}', values: 0.01x95 2x25 }
      - { series: 'deepgbm_rollbacks_total', values: 0x110 1x10 }
      - { series: 'deepgbm_events_total{outcome="learned"}', values: 0+1000x120 }
      - { series: 'deepgbm_events_total{outcome="unusable"}', values: 0+50x120 }
      - { series: 'deepgbm_events_total{outcome="evicted"}', values: 0+5x120 }
      - { series: 'deepgbm_join_failing', values: 1x120 }
      - { series: 'deepgbm_model_version_age_seconds{job="scorers"}', values: 0+60x120 }
      - { series: 'deepgbm_prediction_latency_seconds_count{job="scorers"}', values: 0+1000x120 }
      - { series: 'deepgbm_requests_total{status="200"}', values: 0+1000x120 }
      - { series: 'deepgbm_requests_total{status="503"}', values: 0+50x120 }
      - { series: 'deepgbm_request_seconds_bucket{le="0.1"}', values: 0+900x120 }
      - { series: 'deepgbm_request_seconds_bucket{le="1.0"}', values: 0+1000x120 }
      - { series: 'deepgbm_request_seconds_bucket{le="+Inf"}', values: 0+1000x120 }
      - { series: 'deepgbm_outbox_events_total{outcome="refused"}', values: 0+5x120 }
      - { series: 'deepgbm_changed{kind="unit", column="price"}', values: 1x120 }
      - { series: 'deepgbm_changed{kind="labels", column="bought"}', values: 1x120 }
      - { series: 'deepgbm_related_state{source="views", state="current"}', values: 0x120 }
      - { series: 'deepgbm_related_state{source="views", state="silent"}', values: 1x120 }
      - { series: 'deepgbm_changed{kind="unknown_key", column=""}', values: 1x120 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - { labels: '{alertname="DeepGBMDown"}', value: 1 }
          - { labels: '{alertname="DeepGBMStalled"}', value: 1 }
          - { labels: '{alertname="DeepGBMNotReady"}', value: 1 }
          - { labels: '{alertname="DeepGBMFallingBehind"}', value: 1 }
          - { labels: '{alertname="DeepGBMVersionsNotWritten"}', value: 1 }
          - { labels: '{alertname="DeepGBMWorseThanFrozen"}', value: 1 }
          - { labels: '{alertname="DeepGBMLossDrift"}', value: 1 }
          - { labels: '{alertname="DeepGBMFeatureDrift"}', value: 1 }
          - { labels: '{alertname="DeepGBMRolledBack"}', value: 1 }
          - { labels: '{alertname="DeepGBMDeadLetters"}', value: 1 }
          - { labels: '{alertname="DeepGBMEventsEvicted"}', value: 1 }
          - { labels: '{alertname="DeepGBMJoinFailing"}', value: 1 }
          - { labels: '{alertname="DeepGBMScorerStale"}', value: 1 }
          - { labels: '{alertname="DeepGBMServerRefusing"}', value: 1 }
          - { labels: '{alertname="DeepGBMServerSlow"}', value: 1 }
          - { labels: '{alertname="DeepGBMServedEventsRefused"}', value: 1 }
          - { labels: '{alertname="DeepGBMColumnChanged"}', value: 1 }
          - { labels: '{alertname="DeepGBMLabelsStopped"}', value: 1 }
          - { labels: '{alertname="DeepGBMRelatedTopicBehind"}', value: 1 }
  - name: each cause of a stall fires within two minutes
    interval: 1m
    input_series:
      - { series: 'deepgbm_stalled{cause="broker"}', values: 0x5 1x5 }
      - { series: 'deepgbm_stalled{cause="leader"}', values: 0x5 1x5 }
      - { series: 'deepgbm_stalled{cause="store"}', values: 0x5 1x5 }
      - { series: 'deepgbm_stalled{cause="registry"}', values: 0x5 1x5 }
      - { series: 'deepgbm_stalled{cause="publish"}', values: 0x5 1x5 }
      - { series: 'deepgbm_stalled{cause="commit"}', values: 0x5 1x5 }
      - { series: 'deepgbm_stalled{cause="fetch"}', values: 0x5 1x5 }
      - { series: 'deepgbm_stalled{cause="agent"}', values: 0x5 1x5 }
    promql_expr_test:
      - expr: count by (cause) (ALERTS{alertstate="firing", cause!=""})
        eval_time: 8m
        exp_samples:
          - { labels: '{cause="broker"}', value: 1 }
          - { labels: '{cause="leader"}', value: 1 }
          - { labels: '{cause="store"}', value: 1 }
          - { labels: '{cause="registry"}', value: 1 }
          - { labels: '{cause="publish"}', value: 1 }
          - { labels: '{cause="commit"}', value: 1 }
          - { labels: '{cause="fetch"}', value: 1 }
          - { labels: '{cause="agent"}', value: 1 }
  - name: the learner's target vanishes, and a scorer's stays
    interval: 1m
    input_series:
      - { series: 'deepgbm_agent{job="pods", instance="a", role="learner"}', values: 1x5 stale }
      - { series: 'deepgbm_agent{job="pods", instance="b", role="scorer"}', values: 1x20 }
      - { series: 'deepgbm_ready{job="pods", instance="b"}', values: 1x20 }
    promql_expr_test:
      - expr: count by (role) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{role="learner"}', value: 1 }]
  - name: of two models in one job, only the one in trouble is named
    interval: 1m
    input_series:
      - { series: 'deepgbm_agent{job="pods", instance="a", role="learner", model_name="offers"}', values: 1x5 stale }
      - { series: 'deepgbm_agent{job="pods", instance="b", role="learner", model_name="returns"}', values: 1x20 }
      - { series: 'deepgbm_ready{job="pods", instance="b", model_name="returns"}', values: 1x20 }
    alert_rule_test:
      - alertname: DeepGBMDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { job: pods, role: learner, model_name: offers, severity: page }
            exp_annotations:
              summary: "offers: A learner, scorer or server does not answer."
              runbook: docs/runbook.md#deepgbmdown
  - name: no target was ever found
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: '{}', value: 1 }]
