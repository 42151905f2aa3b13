rule_files: [../../deploy/alerts.yml]
tests:
  - name: a proxy with old findings and one bad minute is left alone
    interval: 1m
    input_series:
      - {series: 'up{job="mcp-audit"}', values: 1x90}
      - {series: 'mcp_audit_findings_total{rule="a",party="server",severity="error"}', values: 3x90}
      - {series: 'mcp_audit_findings_total{rule="b",party="server",severity="advice"}', values: 1+1x90}
      - {series: 'mcp_audit_http_errors_total{status="502"}', values: 0+0x78 5x11}
      - {series: 'mcp_audit_resumes_total{outcome="accepted"}', values: 0+10x90}
      - {series: 'mcp_audit_resumes_total{outcome="refused"}', values: 0+1x90}
      - {series: 'mcp_audit_unaudited_total{reason="r"}', values: 1x90}
      - {series: mcp_audit_faults_armed, values: 0+0x90}
      - {series: mcp_audit_internal_errors, values: 0+0x90}
      - {series: mcp_audit_recording, values: 1x90}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 81m, exp_samples: []}
  - name: every alert fires, also for a first finding
    interval: 1m
    input_series:
      - {series: 'up{job="mcp-audit"}', values: 0+0x30}
      - {series: 'mcp_audit_findings_total{rule="a",party="server",severity="error"}', values: _x25 1x5}
      - {series: 'mcp_audit_http_errors_total{status="502"}', values: 0+5x30}
      - {series: 'mcp_audit_resumes_total{outcome="accepted"}', values: 0+1x30}
      - {series: 'mcp_audit_resumes_total{outcome="refused"}', values: 0+1x30}
      - {series: 'mcp_audit_unaudited_total{reason="r"}', values: _x25 1x5}
      - {series: mcp_audit_faults_armed, values: 1x30}
      - {series: mcp_audit_recording, values: 0+0x30}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 30m
        exp_samples: [{labels: "{}", value: 7}]
  - name: the audit process alert fires for a process that is down or restarted, and not for an old restart
    interval: 1m
    input_series:
      - {series: 'mcp_audit_audit_up{instance="down"}', values: 0+0x30}
      - {series: 'mcp_audit_audit_restarts{instance="restarted"}', values: 0+0x25 1x4}
      - {series: 'mcp_audit_audit_up{instance="healthy"}', values: 1x30}
      - {series: 'mcp_audit_audit_restarts{instance="healthy"}', values: 1x30}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="McpAuditProcessFailed",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{instance="down"}', value: 1}, {labels: '{instance="restarted"}', value: 1}]
  - name: the memory alert fires on the sum of both processes
    interval: 1m
    input_series:
      - {series: 'process_resident_memory_bytes{job="kubernetes-pods",instance="high"}', values: 500000000x10}
      - {series: 'mcp_audit_audit_process_resident_memory_bytes{job="kubernetes-pods",instance="high"}', values: 500000000x10}
      - {series: 'process_resident_memory_bytes{job="kubernetes-pods",instance="low"}', values: 100000000x10}
      - {series: 'mcp_audit_audit_process_resident_memory_bytes{job="kubernetes-pods",instance="low"}', values: 500000000x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="McpAuditMemoryHigh",alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="high"}', value: 1}]

  - name: a proxy that is down is recognized under any job name
    interval: 1m
    input_series:
      - {series: 'up{job="kubernetes-pods",instance="proxy"}', values: 1x5 0x10}
      - {series: 'mcp_audit_audit_up{job="kubernetes-pods",instance="proxy"}', values: 1x5}
      - {series: 'up{job="kubernetes-pods",instance="other"}', values: 1x5 0x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="McpAuditDown",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{instance="proxy"}', value: 1}]
