# A broker, a worker, a server and the simulated listeners of a home page, for trying longplay out.
# The dashboard is at http://localhost:8470/ (any user name; the password is the token), and Kafka at localhost:9092.
name: longplay

x-longplay: &longplay
  build: .
  init: true
  environment:
    LONGPLAY_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
    # Inside the containers. Their ports are published on loopback alone.
    LONGPLAY_WORKER__HOST: 0.0.0.0
    LONGPLAY_SERVE__HOST: 0.0.0.0
    LONGPLAY_SERVE__TOKEN: ${LONGPLAY_SERVE__TOKEN:-only-for-trying-out}
  volumes:
    - ./examples/live-home.toml:/etc/longplay.toml:ro
    - state:/var/lib/longplay

services:
  kafka:
    image: apache/kafka:4.3.0
    # Setting any one property discards all of the image's defaults, so this list is complete.
    environment:
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_NODE_ID: 1
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://localhost:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    ports:
      - 127.0.0.1:9092:9092
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 10s
      timeout: 20s
      retries: 12
    restart: unless-stopped

  topics:
    <<: *longplay
    command: [topics, create, --config, /etc/longplay.toml]
    depends_on:
      kafka: { condition: service_healthy }

  worker:
    <<: *longplay
    command: [worker, --config, /etc/longplay.toml]
    depends_on:
      topics: { condition: service_completed_successfully }
    ports:
      - 127.0.0.1:9470:9470
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:9470/readyz')"]
      interval: 10s
      start_period: 60s
    stop_grace_period: 30s
    restart: unless-stopped

  server:
    <<: *longplay
    command: [serve, --config, /etc/longplay.toml]
    depends_on:
      topics: { condition: service_completed_successfully }
    ports:
      - 127.0.0.1:8470:8470
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8470/readyz')"]
      interval: 10s
      start_period: 60s
    stop_grace_period: 30s
    restart: unless-stopped

  # Leave it out, with `docker compose up worker server`, to send events of your own.
  traffic:
    <<: *longplay
    command:
      [simulate, --config, /etc/longplay.toml, --world, home, --server, "http://server:8470", --rate, "120", --speed, "480"]
    depends_on:
      server: { condition: service_healthy }
    restart: unless-stopped

volumes:
  kafka:
  state:
