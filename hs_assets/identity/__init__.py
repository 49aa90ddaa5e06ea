"""Which project and recipe own rows, versions and releases. That is recorded, and never guessed from files."""
