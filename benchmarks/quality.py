"""Our EAGLE3 against speculators 0.9.0's, on the same states and with as many tuning runs.

    pip install --no-deps speculators==0.9.0
    python -m benchmarks.quality --scratch DIR --data FILE... --workers 14 --seeds 5
    python -m benchmarks.quality --scratch DIR --data FILE --rows 600 --model MODEL --changes 2

Each side tries its changes one at a time, and then the good ones together at three rates. Tuning is scored on one
half of the validation split, and the seeds that follow on the other. Both drafts are scored by our forward pass.
A run that is stopped goes on from the scratch folder.
"""

import json
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch

from benchmarks import peer_training
from benchmarks.trial_ground import arguments, change, pipeline, pool, prepare, score, train
from hs_assets.progress import Progress
from hs_assets.store.fingerprints import fingerprint

Keys = dict[str, Any]
TUNING, TEST = 0, 1
SETTLED = 20  # steps, after which nothing compiles

BASES: dict[str, Keys] = {
    "ours": {"optimizer": "muon", "learning_rate": 4e-3},
    "speculators": {"learning_rate": 4e-3},
}
_NORMS = peer_training.DEFAULTS["norms"]
CHANGES: dict[str, list[Keys]] = {
    "ours": [],
    "speculators": [
        *({"loss": loss} for loss in ("lk_hybrid", '{"kl_div": 0.5, "ce": 0.5}', "ce", "nla", "jsd")),
        *({"loss": loss} for loss in ('{"ce": 0.1, "tv": 0.9}', '{"kl_div": 0.3, "tv": 0.7}')),
        {"trained_head": True},
        {"optimizer": "adamw"},
        {"batch_tokens": 4096},
        *({"learning_rate": rate} for rate in (1e-3, 2e-3, 8e-3, 1.6e-2)),
        *({"step_decay": decay} for decay in (0.8, 0.6)),
        *({"weight_decay": decay} for decay in (0.0, 0.3)),
        *({"warm_up": share} for share in (0.03, 0.1)),
        *({"norms": [norm for norm in _NORMS if norm != left_out]} for left_out in _NORMS),
        {"norms": ["norm_before_residual", "fc_norm", "norm_output"]},
    ],
}


class Clock(Progress):
    """Seconds for a trained token, once settled. A CPU is shared, so there it counts this process's own time."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def advance(self, amount: int, note: str = "") -> None:
        self.marks.append((time.perf_counter() if torch.cuda.is_available() else time.process_time(), amount))

    def rate(self) -> float | None:
        marks = self.marks[SETTLED:]
        return sum(amount for _, amount in marks[1:]) / (marks[-1][0] - marks[0][0]) if len(marks) > 1 else None


def run(options: Any, side: str, keys: Keys, seed: int, alone: bool = False) -> Keys:
    """The length on each half."""
    file = options.scratch / f"{fingerprint(side, keys, seed, alone, options.epochs)}.json"
    if not file.exists():
        clock = Clock()
        if side == "ours":
            draft = train(own := pipeline(options, seed=seed, **keys), clock)
        else:
            own = pipeline(options, seed=seed, epochs=keys.get("epochs", options.epochs))
            draft = peer_training.train_peer(own, peer_training.DEFAULTS | keys, clock, whole_compiled=alone)
        lengths = [score(draft, own, half)["length"] for half in (TUNING, TEST)]
        file.write_text(json.dumps({"lengths": lengths, "tokens_per_s": clock.rate()}))
    result = json.loads(file.read_text())
    print(f"{side} {json.dumps(keys)}, seed {seed}: {result['lengths'][seed > 0]:.4f}", flush=True)
    return result


def tune(options: Any, side: str, many: Executor) -> Keys:
    def lengths(trials: list[Keys]) -> list[float]:
        futures = [many.submit(run, options, side, keys, 0) for keys in trials]
        return [future.result()["lengths"][TUNING] for future in futures]

    base, changes = BASES[side] | {"batch_tokens": options.batch_tokens}, CHANGES[side][: options.changes]
    trials = [base, *(base | own for own in changes)]
    found = lengths(trials)
    good = reduce(or_, (changes[n] for n in np.argsort(found[1:]) if found[n + 1] > found[0]), base)
    together = [good | {"learning_rate": good["learning_rate"] * factor} for factor in (0.5, 1, 2)]
    return [*trials, *together][np.argmax([*found, *lengths(together)])]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--batch-tokens", type=int, default=8192)
    parser.add_argument("--changes", type=int, help="try only so many on each side")
    parser.add_argument("--tuned", type=json.loads, help="each side's keys, in place of tuning")
    options = parser.parse_args()
    prepare(options, [{}])
    with pool(options.workers) as many:
        many.submit(int).result()  # forks, before there are threads
        with ThreadPoolExecutor() as sides:
            best = options.tuned or dict(zip(BASES, sides.map(lambda s: tune(options, s, many), BASES), strict=True))
        print(f"== tuned: {json.dumps(best)}", flush=True)

        def seeds(side: str, keys: Keys) -> list[Any]:
            return [many.submit(run, options, side, keys, seed) for seed in range(1, options.seeds + 1)]

        futures = {side: seeds(side, keys) for side, keys in best.items()}
        results = {side: [future.result() for future in own] for side, own in futures.items()}
        rates = {side: np.median([result["tokens_per_s"] for result in own]) for side, own in results.items()}
        for side, keys in best.items() if options.seeds and torch.cuda.is_available() else ():
            with pool() as one:  # they shared the card
                rates[side] = one.submit(run, options, side, keys | {"epochs": 1}, 0, True).result()["tokens_per_s"]
        print(f"== tokens/s: {rates}", flush=True)
        epochs = int(options.epochs * rates["ours"] / rates["speculators"])
        longer = seeds("ours", best["ours"] | {"epochs": epochs}) if epochs != options.epochs else futures["ours"]
        results[f"ours, in the same time ({epochs} epochs)"] = [future.result() for future in longer]
    lengths = {name: [round(result["lengths"][TEST], 4) for result in own] for name, own in results.items()}
    for name, own in lengths.items():
        print(f"== {name}: {own}, mean {np.mean(own):.4f}, {change(own, lengths['speculators'])}")


if __name__ == "__main__":
    main()
