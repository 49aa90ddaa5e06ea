# Variants for benchmarks.search, in order of priority. docs/methods.md and docs/performance.md have the results so far.
eagle3: {seed: 0}
dflash2: {type: dflash2}
qk_norm: {norms: [fc_norm, norm_output, qk_norm], against: eagle3}

speculators: {speculators: {}, against: eagle3}
speculators_tuned:
  speculators:
    {learning_rate: 0.006, momentum: 0.9, weight_decay: 0.3, step_decay: 0.8, warm_up: 0.03, wider_attention: true}
  against: eagle3
five_epochs: {epochs: 5, against: speculators_tuned}
vllm_only:
  norms: [fc_norm, norm_output, qk_norm]
  layers: [1, 8, 14, 20, 26, 28]
  temperature: 0.6
  vocab_size: 49152
  batch_tokens: 5120
  against: speculators_tuned

six_layers: {layers: [1, 8, 14, 20, 26, 28], against: eagle3}
sharp_teacher: {temperature: 0.6, against: eagle3}
small_batches: {batch_tokens: 4096, against: eagle3}
eagle3_seed_1: {seed: 1, against: eagle3}
eagle3_seed_2: {seed: 2, against: eagle3}

dspine: {type: dspine, against: dflash2}
dspark: {type: dspark, against: dflash2}
dflash2_few_anchors: {type: dflash2, anchor_share: 0.25, against: dflash2}
dflash2_hard_labels: {type: dflash2, loss: dpace, against: dflash2}

# Acceptance length against the amount of data.
eagle3_quarter: {every: 4, against: eagle3}
eagle3_sixteenth: {every: 16, against: eagle3}
dflash2_quarter: {type: dflash2, every: 4, against: eagle3_quarter}
dflash2_sixteenth: {type: dflash2, every: 16, against: eagle3_sixteenth}

# What float8 training costs, and what finer states gain.
float8: {float8: true, against: eagle3}
int8: {codec: int8, against: eagle3}
