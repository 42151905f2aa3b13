"""The `oauth` setting: lets a client log in through the reverse proxy."""
