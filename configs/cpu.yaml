# A small model on this host's CPU:  serve run configs/cpu.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: stillup
    import_path: serve_app:build_app
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cpu
