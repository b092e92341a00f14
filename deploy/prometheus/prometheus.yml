global:
  scrape_interval: 10s
  evaluation_interval: 10s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: deepgbm-learner
    static_configs: [{ targets: ["learner:8000"] }]
  - job_name: deepgbm-scorer
    dns_sd_configs: [{ names: [scorer], type: A, port: 8000 }] # finds every replica
  - job_name: deepgbm-server
    dns_sd_configs: [{ names: [server], type: A, port: 8000 }]
