# Trains an EAGLE3 draft for Qwen3-8B on one 80 GB GPU.
# This recipe has been run only with a tiny stand-in model.
# Start with `hs-assets plan`, and then `hs-assets run --trial`.
target:
  model: Qwen/Qwen3-8B
  template_options: {enable_thinking: false}  # Use the same options that you will serve with.
datasets:
  chat:
    path: hf://datasets/HuggingFaceH4/ultrachat_200k
    split: train_sft
    # Qwen3's chat template turns each answer into a separate sample that repeats the history. Hidden states take
    # 17 kB per token. We guess 4,000 tokens per row, so these rows need 1.7 TB.
    limit: 25000
answers:
  regenerate: true
draft:
  type: eagle3
  epochs: 3
cluster:
  gpus: 1
  memory: 64Gi
automation:
  enabled: false  # This keeps the sensor from starting to train an example recipe.
