# Prometheus rules, for `rule_files`. They expect the server's scrape job to be called dirac-wms.
groups:
  - name: dirac-wms
    rules:
      - alert: WmsServerDown
        expr: up{job="dirac-wms"} == 0
        for: 5m
      - alert: WmsDatabaseDown
        expr: dirac_wms_database_up == 0
        for: 5m
      - alert: WmsDutyFailing
        expr: dirac_wms_duty_failing == 1
        for: 10m
      - alert: WmsIssuerDown
        expr: dirac_wms_issuer_up == 0
        for: 1h
      - alert: WmsNothingRuns
        expr: dirac_wms_jobs_waiting > 0 and dirac_wms_jobs_leased == 0
        for: 2h
      - alert: WmsRestoreNotResumed
        expr: dirac_wms_restore_paused == 1
        for: 6h
      - alert: WmsLeasesLost
        expr: sum(increase(dirac_wms_leases_lost_total[30m])) > 10
      - alert: WmsAttemptsGoWrong
        expr: >
          sum(rate(dirac_wms_attempts_total{outcome=~"lost|abandoned|unfit|refused"}[30m]))
          > 0.2 * sum(rate(dirac_wms_attempts_total[30m]))
        for: 30m
      - alert: WmsMatchingSlow
        expr: histogram_quantile(0.95, sum by (le) (rate(dirac_wms_match_seconds_bucket[10m]))) > 1
        for: 15m
      - alert: WmsRequestsFail
        expr: sum(rate(dirac_wms_requests_total{status=~"5.."}[10m])) > 0.1
        for: 10m
