# docker compose -f deploy/compose.yaml up --build
# Simulated offers flow through a learner and a scorer. A server answers on 127.0.0.1:8080, and Grafana on 3000.
name: deepgbm

x-deepgbm: &deepgbm
  build: { context: .., dockerfile: deploy/Dockerfile, target: online }
  volumes: [data:/data]
  environment:
    DEEPGBM_BROKER: kafka:9092
    DEEPGBM_EVENTS: offers
    DEEPGBM_MODEL_NAME: offers
    DEEPGBM_METRICS_HOST: 0.0.0.0
    DEEPGBM_METRICS_PORT: "8000"
    DEEPGBM_LOG_FORMAT: json
    DEEPGBM_ALERT_RATE: "0.05"

x-service: &service
  <<: *deepgbm
  restart: on-failure # also until the feeder has made the topic
  stop_grace_period: 30s # above --stop-seconds
  depends_on: [feeder]
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
    start_period: 2m

services:
  kafka:
    image: apache/kafka:4.2.1
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_NUM_PARTITIONS: "4"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: [kafka:/var/lib/kafka/data]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]
      interval: 10s
      retries: 10

  bootstrap:
    <<: *deepgbm
    build: { context: .., dockerfile: deploy/Dockerfile }
    command:
      - sh
      - -c
      - >-
        test -d /data/model || { python /app/examples/simulate.py prices /data 200000
        && deepgbm bootstrap /data/history.csv --label bought --id offer --out /data/model; }

  feeder:
    <<: *deepgbm
    command: [deepgbm, feed, /data/live.csv, --topic, offers, --id, offer, --rate, "200"]
    depends_on:
      kafka: { condition: service_healthy }
      bootstrap: { condition: service_completed_successfully }

  learner:
    <<: *service
    command: [deepgbm, run, /data/model, --no-publish]

  scorer:
    <<: *service
    command: [deepgbm, score, /data/model, --predictions, offers.predictions]

  server:
    <<: *service
    command: [deepgbm, serve, /data/model, --host, 0.0.0.0, --port, "8080", --explain, "2", --outbox-dir, /data/outbox]
    ports: ["127.0.0.1:8080:8080"]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: [./prometheus:/etc/prometheus:ro]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/deepgbm.json
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/datasources.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/dashboards.yml:ro
      - ./grafana/deepgbm.json:/dashboards/deepgbm.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  data:
  kafka:
