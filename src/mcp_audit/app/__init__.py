"""The composition root: it starts, connects and stops the relay half and the audit half."""
