# An EAGLE3 draft for Qwen3-8B on one GPU of 80 GB.
# It has been run only on a tiny stand-in for the model: start with `plan`, then `run --trial`.
target:
  model: Qwen/Qwen3-8B
  template_options: {enable_thinking: false}  # as you will serve it
datasets:
  chat:
    path: hf://datasets/HuggingFaceH4/ultrachat_200k
    split: train_sft
    # This template makes each answer a sample, with its history. At 17 kB of states a token, and a guessed 4,000
    # tokens a row, these take 1.7 TB.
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
  enabled: false  # so that the sensor does not start on an example
