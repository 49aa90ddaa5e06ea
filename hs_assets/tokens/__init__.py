"""Conversations in, token ids and answer masks out."""
