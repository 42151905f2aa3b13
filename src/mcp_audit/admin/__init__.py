"""The administrative interfaces of a running proxy: control API, dashboard and telemetry."""
