global:
  scrape_interval: 5s # grafana/datasource.yaml repeats this

scrape_configs:
  - job_name: isotoken
    static_configs:
      - targets: ["isotoken:8000"] # /metrics needs no API key
