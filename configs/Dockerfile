# From the repository's root:  docker build -f configs/Dockerfile -t stillup .
FROM python:3.12-slim

# Triton builds its launchers with a C compiler, and KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir -c /src/constraints/gpu.txt '/src[cuda13,vision]' && rm -rf /src

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
CMD ["stillup", "--help"]
