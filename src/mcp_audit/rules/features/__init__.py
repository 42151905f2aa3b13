"""What servers and clients offer each other: tools, listings, roots, sampling, elicitation and tasks."""
