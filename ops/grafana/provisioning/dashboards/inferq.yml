apiVersion: 1
providers:
  - {name: inferq, type: file, options: {path: /var/lib/grafana/dashboards}}
