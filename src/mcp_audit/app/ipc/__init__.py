"""The channel between the relay process and the audit process."""
