"""Several learners on one model, without Kafka: each predicts and joins its partitions, and one of them also trains."""
