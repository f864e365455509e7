global:
  scrape_interval: 15s

scrape_configs:
  - job_name: shardwire
    static_configs:
      - targets: ["server-0:9470", "server-1:9470", "server-2:9470"]
