"""Event streams: how they open and close, and which messages each may carry."""
