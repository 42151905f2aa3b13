"""The OAuth client of the probe: discovery, login and refresh. Only `login` and `grants` import authlib."""
