# What all models share. An overlay adds its own model, table and topics.
# Put AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, DEEPGBM_TOKEN and any DEEPGBM_SASL_PASSWORD in a Secret named deepgbm.
apiVersion: v1
kind: ConfigMap
metadata: { name: deepgbm }
data:
  DEEPGBM_BROKER: kafka:9092
  DEEPGBM_METRICS_HOST: 0.0.0.0
  DEEPGBM_METRICS_PORT: "8000"
  DEEPGBM_LOG_FORMAT: json
