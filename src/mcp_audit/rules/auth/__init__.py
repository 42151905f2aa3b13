"""Authorization: how tokens are sent, and what a 401 or 403 must tell the client."""
