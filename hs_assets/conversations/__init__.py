"""Read chat datasets, and store their conversations in numbered chunks."""
