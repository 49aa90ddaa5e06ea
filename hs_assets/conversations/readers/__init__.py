"""Turn the bytes of files into records, without knowing what a record means. Nothing here imports `formats`."""
