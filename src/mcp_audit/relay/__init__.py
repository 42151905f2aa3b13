"""The transport-independent part of the proxy: it emits observations and applies faults."""
