# The first finding of a rule creates a new series, which increase() ignores: hence "unless ... offset".
groups:
  - name: mcp-audit
    rules:
      - alert: McpSpecViolated
        expr: |
          sum by (rule, party) (
            (mcp_audit_findings_total{severity="error"} unless mcp_audit_findings_total offset 15m)
            or increase(mcp_audit_findings_total{severity="error"}[15m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.party }} violates {{ $labels.rule }}. `mcp-audit rules {{ $labels.rule }}` explains it."
      - alert: McpServerUnreachable
        expr: increase(mcp_audit_http_errors_total{status="502"}[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Clients of {{ $labels.instance }} keep getting 502."
      - alert: McpResumesRefused
        expr: sum(increase(mcp_audit_resumes_total{outcome="refused"}[15m])) / sum(increase(mcp_audit_resumes_total[15m])) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of broken streams cannot be resumed."
      - alert: McpAuditDown
        # Under another job name, a target is recognized by the metrics that it had.
        expr: up{job="mcp-audit"} == 0 or (up == 0 and on (job, instance) last_over_time(mcp_audit_audit_up[1d]))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not respond, so its clients are probably not served."
      - alert: McpFaultArmed
        expr: mcp_audit_faults_armed > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a fault armed. `mcp-audit fault clear` disarms it."
      - alert: McpTrafficUnaudited
        expr: (mcp_audit_unaudited_total unless mcp_audit_unaudited_total offset 1h) or increase(mcp_audit_unaudited_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: "Not audited: {{ $labels.reason }}."
      - alert: McpAuditImpaired
        expr: mcp_audit_internal_errors > 0 or mcp_audit_recording == 0
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }}, a rule has failed or the recording has stopped. Its log says which."
      - alert: McpAuditProcessFailed
        expr: max_over_time(mcp_audit_audit_up[1m]) == 0 or increase(mcp_audit_audit_restarts[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The audit process of {{ $labels.instance }} is down or was restarted, so some traffic is unaudited."
      - alert: McpAuditMemoryHigh
        # The relay process plus the audit process. sidecar.yaml limits the container to 1 GiB.
        expr: process_resident_memory_bytes + mcp_audit_audit_process_resident_memory_bytes > 900e6
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The two processes of {{ $labels.instance }} use over 900 MB."
