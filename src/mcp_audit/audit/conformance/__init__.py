"""Evaluates the official conformance suite's checks by the suite's criteria. `table.py` lists the checks."""
