# Put AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, DEEPGBM_TOKEN and any DEEPGBM_SASL_PASSWORD in a Secret named deepgbm.
apiVersion: v1
kind: ConfigMap
metadata: { name: deepgbm }
data:
  MODEL: s3://models/offers
  DEEPGBM_BROKER: kafka:9092
  DEEPGBM_EVENTS: offers
  DEEPGBM_METRICS_HOST: 0.0.0.0
  DEEPGBM_METRICS_PORT: "8000"
  DEEPGBM_LOG_FORMAT: json
