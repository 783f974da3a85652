groups:
  - name: paddock
    rules:
      - alert: PaddockDown
        # Whatever its job is called, a target is ours if it has lately had one of our series.
        expr: up == 0 and on (job, instance) last_over_time(paddock_queued_sequences[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: PaddockHasNoWorker
        expr: paddock_model_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no worker that is ready for {{ $labels.model }}."

      - alert: PaddockRequestsFail
        expr: |
          sum by (job, instance) (rate(paddock_requests_total{outcome="failed"}[5m]))
            / sum by (job, instance) (rate(paddock_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.instance }} fail."

      - alert: PaddockWorkerKeepsRestarting
        expr: increase(paddock_worker_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.instance }} keeps restarting; the log says why."

      - alert: PaddockTurnsRequestsAway
        expr: rate(paddock_rejected_requests_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.instance }} is full; add workers."

      - alert: PaddockFirstTokenIsSlow
        expr: |
          histogram_quantile(0.95, rate(paddock_time_to_first_token_seconds_bucket[10m])) > 25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty to {{ $labels.instance }} waits over 25 s for a token."

      - alert: PaddockKvCacheIsTooSmall
        expr: rate(paddock_preemptions_total[5m]) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.instance }} keeps recomputing sequences; raise --kv-cache-size."

      - alert: PaddockIsThrottled
        expr: rate(paddock_cpu_throttled_seconds[5m]) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A CPU quota holds {{ $labels.instance }} back; give it exclusive cores."

      - alert: PaddockWorkerIsOffItsCores
        expr: paddock_worker_cpus{kind="outside_plan"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Something has moved worker {{ $labels.worker }} of {{ $labels.instance }} off its planned CPUs."
