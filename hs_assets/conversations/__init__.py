"""Chat files in, numbered chunks of conversations out."""
