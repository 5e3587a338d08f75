# Prometheus alert rules. The thresholds are starting points.
groups:
  - name: slaterank
    rules:
      - alert: RequestsFail
        expr: sum(rate(slaterank_requests_total{status!="200"}[5m])) / sum(rate(slaterank_requests_total[5m])) > 0.01
        for: 5m
        annotations: {summary: Over 1% of the requests get no page.}
      - alert: PagesAreSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(slaterank_request_seconds_bucket[5m]))) > 0.1
        for: 10m
        annotations: {summary: One page in a hundred takes over 100 ms.}
      - alert: ReloadFails
        expr: >-
          increase(slaterank_reloads_total{result="failed"}[15m]) > 0
          or increase(slaterank_policy_reloads_total{result="failed"}[15m]) > 0
        annotations: {summary: "A new model or policy is broken, and the old one is still served."}
      - alert: RuleIsOff
        expr: rate(slaterank_missing_rule_columns_total[10m]) > 0 or slaterank_policy_skipped > 0
        for: 10m
        annotations: {summary: "Requests lack a rule's column, or the model cannot serve part of the policy."}
      - alert: ModelIsOld
        expr: slaterank_model_age_seconds{arm="main"} > 7 * 86400
        annotations: {summary: The daily job has swapped no model in for a week.}
      - alert: LogIsDropped
        expr: rate(slaterank_log_rows_total{result="dropped"}[5m]) > 0
        annotations: {summary: Served pages cannot be written.}
      - alert: StoreIsDown
        expr: rate(slaterank_store_failures_total[5m]) > 0
        for: 2m
        annotations: {summary: "Pages are built without the store, or writes are refused."}
      - alert: NumbersAreOutOfRange
        expr: >-
          sum by (feature) (rate(slaterank_outside_total[15m]))
          / scalar(sum(rate(slaterank_candidates_total[15m]))) > 0.2
        for: 15m
        annotations: {summary: "{{ $labels.feature }} is outside its training range. Has its unit changed?"}
