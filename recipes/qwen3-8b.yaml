# An EAGLE3 draft for Qwen3-8B on one GPU of 80 GB. It has not been run: start with `plan`, then `run --trial`.
target:
  model: Qwen/Qwen3-8B
  template_options: {enable_thinking: false}  # as you will serve it
datasets:
  chat:
    path: hf://datasets/HuggingFaceH4/ultrachat_200k
    split: train_sft
    limit: 50000  # states take about 16 kB a token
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
