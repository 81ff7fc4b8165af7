# Two engines on CPUs, and updates with no dip:  serve deploy configs/two-replicas.yaml
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: stillup
    import_path: serve_app:build_app
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cpu
      standby: false
      max_model_len: 2048
    deployments:
      - name: Stillup
        num_replicas: 2
        max_surge_percent: 50  # In an update, a new engine loads before an old one stops.
