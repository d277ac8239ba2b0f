apiVersion: 1
providers:
  - name: tallybayes
    type: file
    options:
      path: /etc/grafana/dashboards
