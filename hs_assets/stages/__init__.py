"""A `Stage` object for each stage of the pipeline, one table of them, and the worker that computes their results."""
