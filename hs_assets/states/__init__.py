"""Tokens in, shards of the target's hidden states out."""
