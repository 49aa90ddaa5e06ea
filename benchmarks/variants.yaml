# Variants for benchmarks.search, in order of priority. docs/methods.md and docs/performance.md have the results so far.
eagle3: {seed: 0}
dspark: {type: dspark}
dflash2: {type: dflash2, against: dspark}
dspine: {type: dspine, against: dspark}
dflash: {type: dflash, against: dspark}

# What float8 training costs, and what finer states gain.
float8: {float8: true, against: eagle3}
int8: {codec: int8, against: eagle3}
eagle3_seed_1: {seed: 1, against: eagle3}
float8_seed_1: {float8: true, seed: 1, against: eagle3_seed_1}
int8_seed_1: {codec: int8, seed: 1, against: eagle3_seed_1}

dflash2_soft_labels: {type: dflash2, loss: kl, temperature: 0.5, against: dflash2}
dflash2_all_anchors: {type: dflash2, anchor_share: 1, against: dflash2}
dflash2_shallow: {type: dflash2, depth: 3, against: dflash2}
dflash2_half_rate: {type: dflash2, learning_rate: 0.0035, against: dflash2}
dflash2_deep_layers: {type: dflash2, layers: [1, 14, 20, 23, 28], against: dflash2}
dspark_kl: {type: dspark, loss: kl, temperature: 0.5, against: dspark}

deep_layers: {layers: [1, 23, 28], against: eagle3}
six_layers: {layers: [1, 8, 14, 20, 23, 28], against: eagle3}
half_rate: {learning_rate: 0.0035, against: eagle3}
small_batches: {batch_tokens: 2560, against: eagle3}
sharp_teacher: {temperature: 0.5, against: eagle3}
state_loss: {state_weight: 16, against: eagle3}
extra_losses: {state_weight: 16, prompt_weight: 0.4, against: eagle3}

eagle3_seed_2: {seed: 2, against: eagle3}
float8_seed_2: {float8: true, seed: 2, against: eagle3_seed_2}
int8_seed_2: {codec: int8, seed: 2, against: eagle3_seed_2}
