"""What does a codec cost in acceptance? Train on its states with several seeds, and score on bfloat16 ones.

    python -m benchmarks.codec_quality --scratch DIR --data gsm8k_train.jsonl --rows 400 --model MODEL
    python -m benchmarks.codec_quality --scratch DIR --data FILE... --seeds 8 --workers 8 --float8

Runs with one seed see the same batches from the same initial weights.
"""

from typing import Any

import numpy as np

from benchmarks.trial_ground import arguments, change, pipeline, pool, prepare, score, train

CODECS = ("bf16", "int8", "int4")


def length(options: Any, variant: str, seed: int) -> float:
    draft = train(pipeline(options, variant.replace("float8", "int8"), seed=seed, float8=variant == "float8"))
    found = score(draft, pipeline(options, "bf16"))["length"]
    print(f"{variant}, seed {seed}: {found:.4f}", flush=True)
    return found


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--float8", action="store_true", help="also train on int8 states with float8 products")
    options = parser.parse_args()
    prepare(options, [{"codec": codec} for codec in CODECS])
    variants = CODECS + ("float8",) * options.float8
    with pool(options.workers) as many:
        futures = {v: [many.submit(length, options, v, seed) for seed in range(options.seeds)] for v in variants}
        lengths = {variant: [future.result() for future in by_seed] for variant, by_seed in futures.items()}
    for variant, by_seed in lengths.items():
        base = "int8" if variant == "float8" else "bf16"
        print(f"== {variant}: {np.mean(by_seed):.4f}, {change(by_seed, lengths[base])} against {base}")


if __name__ == "__main__":
    main()
