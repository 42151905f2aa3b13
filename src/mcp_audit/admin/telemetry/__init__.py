"""Metrics and spans for monitoring systems. No label or attribute contains unmasked traffic."""
