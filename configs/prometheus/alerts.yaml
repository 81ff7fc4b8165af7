# Prometheus alert rules: name this file under `rule_files`. docs/faults.md says what to do.
groups:
  - name: stillup
    rules:
      - alert: StillupDown
        expr: absent(stillup:model_available)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No Stillup ingress answers scrapes."}
      - alert: StillupModelIsUnavailable
        expr: stillup:model_available == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model_name }} has no healthy engine. /status has the reason."}
      - alert: StillupLostAnEngine
        expr: increase(stillup:replicas_lost_total{role="engine"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "An engine's replica died or froze, and its weights were loaded again."}
      - alert: StillupLostAnIngress
        expr: increase(stillup:replicas_lost_total{role="ingress"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "An ingress died or froze, and its connections ended."}
      - alert: StillupUnhealthy
        expr: stillup:healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.engine }} can't make progress. /health has the reason."}
      - alert: StillupKeepsFaulting
        expr: increase(stillup:faults_total[15m]) >= 3
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.engine }} keeps recovering from faults. /status lists them."}
      - alert: StillupHasNoStandby
        # Only for engines that have had one, so --no-standby raises nothing.
        expr: stillup:standby_ready == 0 and max_over_time(stillup:standby_ready[1d]) == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.engine }} has no warm standby, so a fault would pause longer."}
      - alert: StillupRunsOnFewerGPUs
        expr: stillup:gpus_wanted - stillup:gpus_used > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.engine }} goes on without {{ $value }} of its GPUs. /status has the cause."}
      - alert: StillupQueueIsSlow
        expr: histogram_quantile(0.9, rate(vllm:request_queue_time_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests wait over 10 s on {{ $labels.engine }}. Add replicas."}
      - alert: StillupKVPoolIsTooSmall
        expr: rate(vllm:num_preemptions_total[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.engine }} keeps preempting. Use FP8 KV or more GPUs."}
