"""Shards in, a trained draft out."""
