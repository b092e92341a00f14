# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a healthy service fires nothing
    interval: 1m
    input_series:
      - { series: 'up{job="deepgbm-learner"}', values: 1x120 }
      - { series: 'deepgbm_ready', values: 0x120 }
      - { series: 'deepgbm_standby', values: 1x120 }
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
      - { series: 'deepgbm_model_version_age_seconds{job="deepgbm-scorer"}', values: 30x120 }
      - { series: 'deepgbm_prediction_latency_seconds_count{job="deepgbm-scorer"}', values: 0+1000x120 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples: []
  - name: a sick one fires every alert
    interval: 1m
    input_series:
      - { series: 'up{job="deepgbm-learner"}', values: 0x120 }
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
      - { series: 'deepgbm_model_version_age_seconds{job="deepgbm-scorer"}', values: 0+60x120 }
      - { series: 'deepgbm_prediction_latency_seconds_count{job="deepgbm-scorer"}', values: 0+1000x120 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - { labels: '{alertname="DeepGBMDown"}', value: 1 }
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
