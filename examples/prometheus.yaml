# Prometheus's config. /metrics needs the server's key, which the file `slaterank-key` beside this one holds.
global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: slaterank # the alerts go by this name
    authorization: {credentials_file: slaterank-key}
    static_configs:
      - targets: [slaterank-0.slaterank-pods:8000, slaterank-1.slaterank-pods:8000] # each pod of kubernetes.yaml
