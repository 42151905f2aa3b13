"""The mitmproxy adapter. compat.py holds every name that is not in the public API of mitmproxy."""
