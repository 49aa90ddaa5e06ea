"""The release gate, which decides which draft is served, and each draft's model card and report."""
