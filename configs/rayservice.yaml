# On Kubernetes with KubeRay. Build configs/Dockerfile, push it, and name it in both `image` lines.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: stillup
spec:
  serveConfigV2: |
    proxy_location: HeadOnly  # connections then outlive any GPU pod
    applications:
      - name: stillup
        import_path: serve_app:build_app
        args:
          model: Qwen/Qwen2.5-72B-Instruct
          device: cuda
          tensor_parallel_size: 4
          placement_timeout: 86400  # KubeRay deploys once the head is up, before any GPU pod is
  serveService:
    spec:
      ports:
        # Only the head has a port of this name, so the GPU pods, which have no proxy, get no traffic.
        - {name: serve, port: 8000, targetPort: http}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray won't start without a token, and KubeRay then makes one
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: stillup:latest
              env:  # /health then answers during a burst of requests, and while the model loads
                - {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: serve_app.proxy.middleware}
              resources:
                limits: {cpu: 8, memory: 16Gi}
              ports:
                - {containerPort: 6379, name: gcs-server}
                - {containerPort: 8265, name: dashboard}
                - {containerPort: 8000, name: http}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: gpus
                image: stillup:latest
                resources:
                  limits: {cpu: 32, memory: 128Gi, nvidia.com/gpu: 4}
                readinessProbe:  # KubeRay's own would also wait for a Serve proxy on this pod
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  timeoutSeconds: 5
