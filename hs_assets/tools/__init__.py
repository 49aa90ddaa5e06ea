"""What the commands do outside the asset graph: status, preflight, gc, verify, estimates and trials."""
