# One GPU:  serve run configs/one-gpu.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: stillup
    import_path: serve_app:build_app
    args:
      model: Qwen/Qwen2.5-7B-Instruct
      device: cuda
      max_model_len: 32768
