"""Fault injection. An ArmedFault decides when to fire, and a Fault what to do. Neither depends on a transport."""
