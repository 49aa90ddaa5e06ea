"""What the store records about versions, releases, warm starts and evaluations. Importing it loads no torch."""
