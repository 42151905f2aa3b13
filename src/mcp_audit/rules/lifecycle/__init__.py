"""The session lifecycle: handshake, capabilities, pings, cancellation and progress."""
