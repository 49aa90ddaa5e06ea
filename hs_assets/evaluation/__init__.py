"""Measures a draft's acceptance length and speed-up, and compares drafts for the release gate."""
