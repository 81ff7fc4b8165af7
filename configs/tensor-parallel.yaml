# One node whose four 80 GB GPUs share each layer:  serve run configs/tensor-parallel.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: stillup
    import_path: serve_app:build_app
    args:
      model: Qwen/Qwen2.5-72B-Instruct
      device: cuda
      tensor_parallel_size: 4
