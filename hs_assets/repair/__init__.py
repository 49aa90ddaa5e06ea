"""Finding damage in the store, and freeing what nothing needs."""
