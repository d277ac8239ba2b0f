global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tallybayes
    # Compose's DNS gives every replica's address. A static target would mix up their counters.
    dns_sd_configs:
      - names: [trainer, predictor]
        type: A
        port: 9464
        refresh_interval: 5s
