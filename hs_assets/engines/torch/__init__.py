"""The torch engine, which runs the target in the model classes of transformers."""
