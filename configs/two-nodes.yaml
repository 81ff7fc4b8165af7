# Two nodes of four GPUs, a pipeline stage on each:  serve deploy configs/two-nodes.yaml
proxy_location: HeadOnly  # connections then outlive any GPU node
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: stillup
    import_path: serve_app:build_app
    runtime_env:
      env_vars:  # these reach every actor
        NCCL_DEBUG: WARN
    args:
      model: Qwen/Qwen2.5-72B-Instruct
      device: cuda
      tensor_parallel_size: 4
      pipeline_parallel_size: 2
