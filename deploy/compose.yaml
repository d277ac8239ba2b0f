# make deploy/.env && docker compose -f deploy/compose.yaml --profile demo up --build
# The dashboard is then at http://127.0.0.1:3000. See docs/operations.md.
# With SERVE=--all in deploy/.env, the workers serve every model.
name: tallybayes

x-worker: &worker
  build:
    context: ..
    args:
      EXTRAS: ${EXTRAS:-http} # http,embed for built-in embeddings
  environment: &environment
    TALLYBAYES_REDIS_URL: redis://:${REDIS_PASSWORD:?run `make deploy/.env` to get passwords}@redis:6379
    TALLYBAYES_LOG_FORMAT: json
    TALLYBAYES_ENCODERS: ${ENCODERS:-}
  volumes:
    - type: bind
      source: ${SPEC:-./model.toml}
      target: /etc/tallybayes/model.toml
      read_only: true
    - type: volume
      source: encoders
      target: /opt/tallybayes/encoders
  depends_on: [redis]
  restart: unless-stopped
  stop_grace_period: 30s
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  redis:
    image: redis:7.4.6-alpine
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory
      - ${REDIS_MAXMEMORY:-2gb}
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?run `make deploy/.env` to get passwords}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 10s
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: [redis:/data]
    restart: unless-stopped

  trainer:
    <<: *worker
    command: trainer ${SERVE:-${MODEL:-tickets} --spec /etc/tallybayes/model.toml}

  predictor:
    <<: *worker
    command: predictor ${SERVE:-${MODEL:-tickets} --spec /etc/tallybayes/model.toml}

  http:
    <<: *worker
    command: [http, --port, "8000"]
    environment:
      <<: *environment
      TALLYBAYES_HTTP_HOST: 0.0.0.0
      TALLYBAYES_HTTP_TOKEN: ${HTTP_TOKEN:-} # without one, the front refuses to start
      TALLYBAYES_HTTP_REVIEW_TOKEN: ${HTTP_REVIEW_TOKEN:-}
      TALLYBAYES_HTTP_ADMIN_TOKEN: ${HTTP_ADMIN_TOKEN:-}
      TALLYBAYES_METRICS_PORT: "8000" # where the image's health check asks for /healthz
    ports: ["127.0.0.1:${HTTP_PORT:-8000}:8000"]

  feed:
    <<: *worker
    profiles: [demo]
    command: [feed, "${MODEL:-tickets}"]
    healthcheck: { disable: true }
    restart: "no"

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run `make deploy/.env` to get passwords}
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tallybayes.json
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      # One by one, so that the image's other provisioning folders stay in sight.
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  encoders:
  redis:
  prometheus:
  grafana:
