global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: ax
    static_configs:
      - targets: ["ax:9464"] # Every server. The leader answers for the workers and proxies.
