"""Small helpers that know nothing about recipes, stores or models."""
