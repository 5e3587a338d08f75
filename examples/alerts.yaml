# Prometheus alert rules. The thresholds are starting points.
groups:
  - name: slaterank
    rules:
      - alert: ServerIsDown
        expr: up{job="slaterank"} == 0 or absent(up{job="slaterank"})
        for: 1m
        annotations: {summary: "A server does not answer, or refuses Prometheus's key."}
      - alert: RequestsFail
        expr: sum(rate(slaterank_requests_total{status!="200"}[5m])) / sum(rate(slaterank_requests_total[5m])) > 0.01
        for: 5m
        annotations: {summary: Over 1% of the requests get no page.}
      - alert: PagesAreSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(slaterank_request_seconds_bucket[5m]))) > 0.1
        for: 10m
        annotations: {summary: One page in a hundred takes over 100 ms.}
      - alert: ReloadFails
        expr: slaterank_refusals > 0
        for: 1m
        annotations: {summary: "A new model, policy or config is refused, and the old one is still served."}
      - alert: NoEventsCome
        expr: >-
          sum(increase(slaterank_writes_total{kind="events"}[1h])) == 0
          and sum(increase(slaterank_requests_total{status="200"}[1h])) > 500
        annotations: {summary: "Pages are served, and no event is posted. Drop this rule if a warehouse exports them."}
      - alert: ValuesAreUnknown
        expr: >-
          sum by (feature) (rate(slaterank_unknown_total{feature!~".*_id"}[15m]))
          / scalar(sum(rate(slaterank_arm_candidates_total[15m]) and on (arm) slaterank_model_info)) > 0.9
        for: 15m
        annotations: {summary: "The model knows hardly any value of {{ $labels.feature }}. Has their spelling changed?"}
      - alert: DeploymentNeedsALook
        expr: kube_job_status_failed{job_name=~"slaterank-status.*"} > 0
        annotations: {summary: "`slaterank status` exits with 6, as when `main` is losing. Its output says why."}
      - alert: RuleIsOff
        expr: >-
          rate(slaterank_missing_rule_columns_total[10m]) > 0
          or slaterank_policy_skipped > 0 or slaterank_unmatched_rule_values > 0
        for: 10m
        annotations: {summary: "Nothing has a rule's column or value, or the model cannot serve it. See /model."}
      - alert: ModelIsOld
        expr: slaterank_model_age_seconds{arm="main"} > 7 * 86400
        annotations: {summary: The daily job has swapped no model in for a week.}
      - alert: LogIsDropped
        expr: rate(slaterank_log_rows_total{result="dropped"}[5m]) > 0
        annotations: {summary: "Served pages are lost, since their journal is full or cannot be written."}
      - alert: LogIsBehind
        expr: min_over_time(slaterank_log_backlog_bytes[10m]) > 10e6
        annotations: {summary: "The {{ $labels.log }} wait in the journal, and do not reach their folder."}
      - alert: PricesAreUnheardOf
        expr: sum(rate(slaterank_beyond_evidence_total[15m])) / sum(rate(slaterank_candidates_total[15m])) > 0.1
        for: 15m
        annotations: {summary: "Many prices are far above any that has sold. Is a feed in cents?"}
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
