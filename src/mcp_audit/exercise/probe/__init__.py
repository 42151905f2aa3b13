"""The probe: a built-in client that generates traffic for the rules to evaluate. It reports no findings itself."""
