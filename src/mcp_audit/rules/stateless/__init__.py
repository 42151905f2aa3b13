"""Rules for the stateless revision 2026-07-28, which has no sessions: each request is self-contained."""
