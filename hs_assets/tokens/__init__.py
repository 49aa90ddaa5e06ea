"""Turn conversations into token ids, with a loss mask that marks the answers."""
