"""Failures that gateways, load balancers and browsers cause for a conforming server."""
