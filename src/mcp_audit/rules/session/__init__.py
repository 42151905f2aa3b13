"""Sessions of Streamable HTTP: their IDs, and how they end."""
