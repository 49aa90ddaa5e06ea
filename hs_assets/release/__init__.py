"""The gate before a draft is served, and what is written about each draft."""
