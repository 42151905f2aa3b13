"""The audit pipeline: the tracker parses observations, rules evaluate its subjects, and violations become findings."""
