apiVersion: 1
providers:
  - name: ax
    type: file
    options:
      path: /etc/grafana/dashboards
