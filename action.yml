name: mcp-audit
description: Probe an MCP server or audit a client's calls to it, with a job summary and SARIF.
inputs:
  url:
    description: The URL of an HTTP server. Give this or `server`.
    default: ""
  server:
    description: The command that starts a stdio server.
    default: ""
  client:
    description: A client command for `mcp-audit run`, with {url} or {command}. Without it, the server is probed.
    default: ""
  args:
    description: Further options of `mcp-audit probe` or `mcp-audit run`, quoted as in a shell.
    default: ""
  upload-sarif:
    description: "If true, upload the findings to code scanning. The job needs `security-events: write`."
    default: "false"
  category:
    description: The code scanning category. Each audit in a workflow needs its own.
    default: mcp-audit
  python-version:
    description: The Python version that runs mcp-audit. Other steps are not affected.
    default: "3.15"
outputs:
  exit-status:
    description: 0 for a pass, 1 for findings, and 2 for an inconclusive run.
    value: ${{ steps.audit.outputs.exit-status }}
  report-directory:
    description: The directory with audit.html, audit.json, audit.md and audit.sarif.
    value: ${{ steps.audit.outputs.report-directory }}
runs:
  using: composite
  steps:
    - name: Install mcp-audit
      shell: bash
      env:
        UV_PYTHON: ${{ inputs.python-version }}
      run: |
        export UV_PROJECT_ENVIRONMENT="$RUNNER_TEMP/mcp-audit-environment"
        "$GITHUB_ACTION_PATH/scripts/uv" sync --quiet --frozen --no-dev --no-editable --reinstall-package mcp-audit
    - name: Audit
      id: audit
      shell: bash
      env:
        INPUT_URL: ${{ inputs.url }}
        INPUT_SERVER: ${{ inputs.server }}
        INPUT_CLIENT: ${{ inputs.client }}
        INPUT_ARGS: ${{ inputs.args }}
      run: |
        "$RUNNER_TEMP/mcp-audit-environment/bin/python" "$GITHUB_ACTION_PATH/scripts/github_action.py"
    - name: Upload SARIF
      # An inconclusive run has too few findings, so its upload would close alerts that are not fixed.
      if: ${{ !cancelled() && inputs.upload-sarif == 'true' && steps.audit.outputs.is-conclusive == 'true' }}
      uses: github/codeql-action/upload-sarif@v4
      with:
        sarif_file: ${{ steps.audit.outputs.report-directory }}/audit.sarif
        category: ${{ inputs.category }}
