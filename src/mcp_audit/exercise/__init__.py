"""The commands that generate traffic: sweep, probe and demo."""
