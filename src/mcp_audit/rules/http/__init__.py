"""Streamable HTTP: request headers, and the response that each kind of request requires."""
