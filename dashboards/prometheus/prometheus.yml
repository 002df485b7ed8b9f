global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rollout
    static_configs:
      # One target for each metrics.port in use. A run names itself, in the label `run`.
      - targets: ["127.0.0.1:9464"]
    # For a run with metrics.token_env:
    # authorization: {credentials_file: /etc/prometheus/token}
