groups:
  - name: varve
    rules:
      - alert: VarveFailing
        expr: max by (job, code) (varve_problems{severity="critical"}) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Varve's clients get errors: {{ $labels.code }}"
          description: Run `varve status`, which says what to do.
      - alert: VarveNeedsAttention
        expr: max by (job, code) (varve_problems{severity="warning"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Varve has less of a margin than it should: {{ $labels.code }}"
          description: Run `varve status`, which says what to do.
      - alert: VarveNotScraped
        expr: up{job="varve"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics"
      - alert: VarveRepairStalled
        expr: >-
          max by (job, pool) (min_over_time(varve_pool_degraded_bytes[30m]) > 0 and delta(varve_pool_degraded_bytes[30m]) >= 0)
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} lacks copies, and is not being repaired"
      - alert: VarveSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(varve_request_duration_seconds_bucket[5m]))) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One request in a hundred takes over half a second
          description: Run `varve top` and `varve doctor`.
      - alert: VarveLimitAhead
        expr: min by (job, subject, name) (varve_forecast_seconds) < 30 * 86400
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "The {{ $labels.subject }} forecast for {{ $labels.name }} is under 30 days"
          description: Run `varve forecast`.
