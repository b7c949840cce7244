# isotoken on one GPU, with Prometheus and Grafana. Settings go in .env, beside this file.
# See docs/deployment.md.
name: isotoken

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates, unlike the default

services:
  isotoken:
    <<: *service
    build: ..
    init: true
    env_file:
      - path: .env
        required: false
    environment:
      # These three are taken from the shell too.
      ISOTOKEN_MODEL:
      ISOTOKEN_API_KEY:
      HF_TOKEN:
      # Prometheus looks here. An ISOTOKEN_PORT in .env moves only the published port.
      ISOTOKEN_HOST: 0.0.0.0
      ISOTOKEN_PORT: 8000
      ISOTOKEN_DRAIN_SECONDS: ${ISOTOKEN_DRAIN_SECONDS:-30}
      GRAFANA_PASSWORD: "" # it is in .env, but is not this service's to know
    # The parts of a duration add up: this is ten seconds more than the drain.
    stop_grace_period: ${ISOTOKEN_DRAIN_SECONDS:-30}s10s
    ports:
      - 127.0.0.1:${ISOTOKEN_PORT:-8000}:8000
    volumes:
      - models:/models
      - cache:/cache
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose one, and put it in deploy/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/isotoken.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/isotoken.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/isotoken.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/isotoken.json:ro
      - grafana:/var/lib/grafana

volumes:
  models:
  cache:
  prometheus:
  grafana:
