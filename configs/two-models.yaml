# Two models behind one address, on three to six GPUs:  serve deploy configs/two-models.yaml
proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: stillup
    import_path: serve_app:build_app
    args:
      device: cuda  # What stands beside the list is the default for each entry.
      models:
        - model: Qwen/Qwen2.5-7B-Instruct
          served_model_name: chat
          data_parallel_size: 2
        - model: Qwen/Qwen2.5-Coder-7B-Instruct
          served_model_name: code
          max_model_len: 16384
    deployments:
      - name: Stillup-code
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 128
