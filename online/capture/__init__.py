"""`deepgbm capture` without Kafka: records to a Parquet table."""
