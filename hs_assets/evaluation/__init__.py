"""How many tokens a draft gets accepted."""
