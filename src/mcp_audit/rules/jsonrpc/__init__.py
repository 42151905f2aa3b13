"""JSON-RPC: well-formed messages, and one response for each request."""
