"""The description of a failed connection to a server."""

_CA_HINT = "to trust a private CA, pass --ca FILE, or set ssl_verify_upstream_trusted_ca in mitmproxy"


def add_certificate_hint(cause: str) -> str:
    """`cause` is the message of Python's ssl module or of mitmproxy."""
    return f"{cause}; {_CA_HINT}" if "certificate verify failed" in cause.lower() else cause
