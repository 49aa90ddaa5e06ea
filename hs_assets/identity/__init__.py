"""Whose rows, versions and releases are whose. It is recorded in the store, and never told from which files exist."""
