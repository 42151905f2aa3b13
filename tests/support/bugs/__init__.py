"""An MCP server that conforms to the spec unless one of its bugs is enabled. It shares no code with the product."""
