# Three servers that hold each shard twice, and a trainer. docs/operating.md has the steps.
name: shardwire

x-container: &container
  image: shardwire
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-settings: &settings
  SHARDWIRE_CONFIG: /etc/shardwire/datasets.toml
  SHARDWIRE_REPLICAS: "2"
  SHARDWIRE_TOKEN_FILE: /run/secrets/token
  SHARDWIRE_MEMORY: 256MiB
  SHARDWIRE_MEMORY_CACHE_SIZE: 256MiB

x-server: &server
  <<: *container
  depends_on:
    sample: {condition: service_completed_successfully}
  secrets: [token]
  volumes:
    # The folder, because a mounted file would not show an edit that replaces it.
    - ./config:/etc/shardwire:ro
    - data:/data:ro
  mem_limit: 1g
  restart: unless-stopped
  stop_grace_period: 15s

services:
  sample:
    <<: *container
    build:
      context: ..
      dockerfile: docker/Dockerfile
    entrypoint: [sh, -c]
    command:
      - >-
        test -e /data/train-00011-of-00012.bagz ||
        shardwire pack --force --lines /usr/share/common-licenses --output /data/train@12.bagz
    volumes: ["data:/data"]

  server-0:
    <<: *server
    environment: {<<: *settings, SHARDWIRE_PART: 0/3}
    ports: ["127.0.0.1:7480:7470"]

  server-1:
    <<: *server
    environment: {<<: *settings, SHARDWIRE_PART: 1/3}
    ports: ["127.0.0.1:7481:7470"]

  server-2:
    <<: *server
    environment: {<<: *settings, SHARDWIRE_PART: 2/3}
    ports: ["127.0.0.1:7482:7470"]

  trainer:
    <<: *container
    depends_on:
      server-0: {condition: service_healthy}
      server-1: {condition: service_healthy}
      server-2: {condition: service_healthy}
    entrypoint: [python, /app/trainer.py]
    command: ["server-0:7470,server-1:7470,server-2:7470", train]
    environment:
      SHARDWIRE_TOKEN_FILE: /run/secrets/token
      # The token crosses Compose's network, which is within this host, in clear text.
      SHARDWIRE_TLS: "0"
    secrets: [token]
    volumes: ["./kubernetes/trainer:/app:ro"]
    healthcheck: {disable: true}

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    # Whoever reaches the port may look, and there is no account with a default password.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/shardwire.json
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/shardwire.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/shardwire.yaml:ro
      - ./grafana/shardwire.json:/etc/grafana/dashboards/shardwire.json:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

secrets:
  token:
    file: ./secrets/token

volumes:
  data:
