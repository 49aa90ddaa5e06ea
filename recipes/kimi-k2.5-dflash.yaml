# The DFlash twin of kimi-k2.5.yaml. The two share their answers and tokens, and each captures its own layers.
# It has not been run: start with `plan`, then `run --trial`.
target:
  model: moonshotai/Kimi-K2.5
  trust_remote_code: true  # its tokenizer and configuration are Python files. Read them, and set `revision`.
datasets:
  chat:
    path: hf://datasets/HuggingFaceH4/ultrachat_200k
    split: train_sft
    limit: 100000  # states take about 44 kB a token
answers:
  regenerate: true
tokens:
  max_length: 8192
states:
  engine: vllm
  engine_args: {tensor_parallel_size: 8}  # answers and evaluation use these too
draft:
  type: dflash
  epochs: 3
  batch_tokens: 65536  # 8,192 for each GPU
evaluation:
  serve: true
  concurrency: [1, 8, 32]
cluster:
  gpus: {states: 8, draft: 8}
  chunks_per_op: 16  # the target takes ten minutes to load
  memory: 512Gi
  shared_memory: 64Gi
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
automation:
  enabled: false  # so that the sensor does not start on an example
  new_files: nightly
