"""Everything that runs the target, to capture its hidden states or to generate answers."""
