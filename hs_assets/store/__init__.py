"""Where every stage keeps its results: fingerprints, checksums and atomic commits on fsspec."""
