"""Building blocks that the draft methods share: decoder layers, rollouts, blocks and their attention."""
