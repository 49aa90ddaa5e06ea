"""The target writes the answers that its draft is trained on."""
