"""`mcp-audit watch`: audits every server in a client's configuration file."""
