"""Rules for how a server handles requests that a conforming client never sends."""
