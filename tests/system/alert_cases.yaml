# For `promtool test rules`. In each case, instance a must fire and instance b must not.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="j", instance="a"}', values: 1 1 0x20}
      - {series: 'paddock_queued_sequences{job="j", instance="a"}', values: 0 0 stale}
      - {series: 'up{job="j", instance="b"}', values: 0x22}
    alert_rule_test:
      - {alertname: PaddockDown, eval_time: 3m}
      - alertname: PaddockDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, instance: a, severity: critical}
            exp_annotations: {summary: a cannot be scraped.}

  - interval: 1m
    input_series:
      - {series: 'paddock_model_ready{instance="a", model="m"}', values: 0x10}
      - {series: 'paddock_model_ready{instance="a", model="n"}', values: 1x10}
      - {series: 'paddock_model_ready{instance="b", model="m"}', values: 0 0 0 1x7}
    alert_rule_test:
      - alertname: PaddockHasNoWorker
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, model: m, severity: critical}
            exp_annotations: {summary: a has no worker that is ready for m.}

  - interval: 1m
    input_series:
      - {series: 'paddock_requests_total{instance="a", outcome="failed"}', values: 0+10x30}
      - {series: 'paddock_requests_total{instance="a", outcome="completed"}', values: 0+90x30}
      - {series: 'paddock_requests_total{instance="b", outcome="failed"}', values: 0+1x30}
      - {series: 'paddock_requests_total{instance="b", outcome="cancelled"}', values: 0+99x30}
      - {series: 'paddock_worker_restarts_total{instance="a", worker="0"}', values: 0+1x30}
      - {series: 'paddock_worker_restarts_total{instance="b", worker="0"}', values: 50x20 51x10}
      - {series: 'paddock_rejected_requests_total{instance="a"}', values: 0+1x30}
      - {series: 'paddock_rejected_requests_total{instance="b"}', values: 0x26 900x4}
      - {series: 'paddock_time_to_first_token_seconds_bucket{instance="a", le="25.0"}', values: 0+90x30}
      - {series: 'paddock_time_to_first_token_seconds_bucket{instance="a", le="60.0"}', values: 0+100x30}
      - {series: 'paddock_time_to_first_token_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x30}
      - {series: 'paddock_time_to_first_token_seconds_bucket{instance="b", le="25.0"}', values: 0+97x30}
      - {series: 'paddock_time_to_first_token_seconds_bucket{instance="b", le="60.0"}', values: 0+100x30}
      - {series: 'paddock_time_to_first_token_seconds_bucket{instance="b", le="+Inf"}', values: 0+100x30}
      - {series: 'paddock_preemptions_total{instance="a", worker="0"}', values: 0+6x30}
      - {series: 'paddock_preemptions_total{instance="b", worker="0"}', values: 0+1x30}
      - {series: 'paddock_cpu_throttled_seconds{instance="a"}', values: 0+6x30}
      - {series: 'paddock_cpu_throttled_seconds{instance="b"}', values: 500+1x30}
      - {series: 'paddock_worker_cpus{instance="a", worker="0", kind="outside_plan"}', values: 2x30}
      - {series: 'paddock_worker_cpus{instance="b", worker="0", kind="outside_plan"}', values: 0x30}
      - {series: 'paddock_worker_cpus{instance="b", worker="0", kind="planned"}', values: 8x30}
    alert_rule_test:
      - alertname: PaddockRequestsFail
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: 10% of requests to a fail.}
      - alertname: PaddockWorkerKeepsRestarting
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, worker: 0, severity: warning}
            exp_annotations: {summary: Worker 0 of a keeps restarting; the log says why.}
      - alertname: PaddockTurnsRequestsAway
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: The queue of a is full; add workers.}
      - alertname: PaddockFirstTokenIsSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: One request in twenty to a waits over 25 s for a token.}
      - alertname: PaddockKvCacheIsTooSmall
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, worker: 0, severity: warning}
            exp_annotations:
              summary: Worker 0 of a keeps recomputing sequences; raise --kv-cache-size.
      - alertname: PaddockIsThrottled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: A CPU quota holds a back; give it exclusive cores.}
      - alertname: PaddockWorkerIsOffItsCores
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, worker: 0, kind: outside_plan, severity: warning}
            exp_annotations: {summary: Something has moved worker 0 of a off its planned CPUs.}
