"""The demo: a client and a server built on the official SDK, which also run standalone, and their runner."""
