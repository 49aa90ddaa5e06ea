# The DFlash twin of kimi-k2.5.yaml. The two share their answers and tokens, and each captures its own layers.
# It has been run only on a tiny stand-in, without vLLM or the model's own code: start with `plan`, then `run --trial`.
# The weights take about 600 GB. In the Helm chart, set modelCache.volume.size to 1Ti, and store.url to a bucket.
target:
  model: moonshotai/Kimi-K2.5
  trust_remote_code: true  # its tokenizer and configuration are Python files. Read them, and set `revision`.
  # template_options: {thinking: false}  # if you will serve it so. It reasons by default.
datasets:
  chat:
    path: hf://datasets/HuggingFaceH4/ultrachat_200k
    split: train_sft
    # This template makes each answer a sample, with its history. At 44 kB of states a token, and a guessed 8,000
    # tokens a row with reasoning, these take 35 TB. `states: {keep: false}` stores none.
    limit: 100000
answers:
  regenerate: true
tokens:
  max_length: 8192
states:
  engine: vllm
  engine_args: {tensor_parallel_size: 8}  # every stage that runs the target uses these, and asks for 8 GPUs
draft:
  type: dflash
  epochs: 3
  batch_tokens: 65536  # 8,192 for each GPU
evaluation:
  serve: true
cluster:
  gpus: {draft: 8}
  chunks_per_op: 16  # because the target is slow to load
  memory: 512Gi
  shared_memory: 64Gi
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
automation:
  enabled: false  # so that the sensor does not start on an example
  new_files: nightly
