# One to four engines of one GPU each, by load:  serve deploy configs/autoscaling.yaml
proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: stillup
    import_path: serve_app:build_app
    args:
      model: Qwen/Qwen2.5-7B-Instruct
      device: cuda
    deployments:
      - name: Stillup
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 128  # half of max_num_seqs
          upscale_delay_s: 10
          downscale_delay_s: 600
