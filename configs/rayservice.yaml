# On Kubernetes with KubeRay. Build configs/Dockerfile, push it, and name it in both `image` lines.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: stillup
spec:
  serveConfigV2: |
    # KubeRay's readiness probe asks each pod's own proxy.
    proxy_location: EveryNode
    applications:
      - name: stillup
        import_path: serve_app:build_app
        args:
          model: Qwen/Qwen2.5-72B-Instruct
          device: cuda
          tensor_parallel_size: 4
  rayClusterConfig:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: stillup:latest
              resources:
                limits: {cpu: 8, memory: 16Gi}
              ports:
                - {containerPort: 6379, name: gcs-server}
                - {containerPort: 8265, name: dashboard}
                - {containerPort: 8000, name: serve}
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
