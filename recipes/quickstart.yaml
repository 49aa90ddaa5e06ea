# Trains a draft for a small model in a few minutes on a laptop. docs/recipes.md lists every key.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  python_help:
    path: data/quickstart.jsonl  # A model wrote these 240 conversations for this project.
    chunk_rows: 60
draft:
  epochs: 3
