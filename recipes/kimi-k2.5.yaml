# Trains an EAGLE3 draft for Kimi-K2.5 on eight H200s, on regenerated answers, and measures it in vLLM.
# This recipe has been run only with a tiny stand-in model, without vLLM or Kimi's own code.
# Start with `hs-assets plan`, and then `hs-assets run --trial`.
# The weights take about 600 GB. In the Helm chart, set modelCache.volume.size to 1Ti, and store.url to a bucket.
target:
  model: moonshotai/Kimi-K2.5
  trust_remote_code: true  # Kimi's tokenizer and config are Python files. Read them, and then set `revision`.
  # template_options: {thinking: false}  # Set this if you will serve with thinking off. It is on by default.
datasets:
  chat:
    path: hf://datasets/HuggingFaceH4/ultrachat_200k
    split: train_sft
    # Kimi's chat template turns each answer into a separate sample that repeats the history. Hidden states take
    # 30 kB per token. We guess 8,000 tokens per row, including reasoning, so these rows need 24 TB.
    # To store no states, set `states: {keep: false}`.
    limit: 100000
answers:
  regenerate: true
tokens:
  max_length: 8192
states:
  engine: vllm
  engine_args: {tensor_parallel_size: 8}  # Every stage that runs the target uses these and requests 8 GPUs.
draft:
  type: eagle3
  epochs: 3
  batch_tokens: 65536  # This is 8,192 tokens per GPU.
evaluation:
  serve: true
cluster:
  gpus: {draft: 8}
  chunks_per_op: 16  # The target is slow to load, so each load processes 16 chunks.
  memory: 512Gi
  shared_memory: 64Gi
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
automation:
  enabled: false  # This keeps the sensor from starting to train an example recipe.
  new_files: nightly
