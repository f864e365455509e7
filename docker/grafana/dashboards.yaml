apiVersion: 1
providers:
  - name: shardwire
    type: file
    options:
      path: /etc/grafana/dashboards
