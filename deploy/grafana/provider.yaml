apiVersion: 1

providers:
  - name: isotoken
    type: file
    options:
      path: /etc/grafana/dashboards
