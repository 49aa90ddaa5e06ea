"""Our EAGLE3 against speculators 0.9.0's, on the same states and with as many tuning runs.

    pip install --no-deps speculators==0.9.0
    python -m benchmarks.quality --scratch DIR --data FILE... --workers 14 --seeds 5
    python -m benchmarks.quality --scratch DIR --data FILE --rows 600 --model MODEL --changes 2

Each side tries its changes one at a time, and then the good ones together at three rates. Tuning is scored on one
half of the validation split, and the seeds that follow on the other. Both drafts are scored by our forward pass.
With --tuned '{"ours": {}}', our side takes its defaults. A run that is stopped resumes from the scratch folder.
"""

import json
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch

from benchmarks import peer_training
from benchmarks.trial_ground import arguments, change, pipeline, pool, prepare, score, train
from hs_assets.store.fingerprints import fingerprint
from hs_assets.utils.progress import Progress

Keys = dict[str, Any]
TUNING, TEST = 0, 1
SETTLED = 20  # steps, after which nothing compiles

BASES: dict[str, Keys] = {"ours": {"learning_rate": 8e-3}, "speculators": {"learning_rate": 8e-3}}
CHANGES: dict[str, list[Keys]] = {
    "ours": [
        {"learning_rate": 4e-3},
        *({"loss": loss, "temperature": t} for loss, t in (("lk", 1), ("kl", 0.5), ("lk", 0.5), ("dpace", 0))),
        {"norms": ["norm_output"]},
        {"norms": ["norm_before_residual", "norm_output"]},
        *({"prompt_weight": weight} for weight in (0.2, 0.4)),
        {"state_weight": 16},
        {"learning_rate": 1.6e-2},
        {"optimizer": "adamw", "learning_rate": 4e-3},
    ],
    "speculators": [
        {"learning_rate": 4e-3},
        *({"loss": loss} for loss in ("lk_hybrid", '{"kl_div": 0.7, "ce": 0.3}', '{"kl_div": 0.5, "tv": 0.5}')),
        {"step_decay": 0.8},
        {"trained_head": True},
        {"norms": ["norm_before_residual", "fc_norm", "norm_output"]},
        {"norms": ["norm_before_fc", "norm_output"]},
        {"optimizer": "adamw", "learning_rate": 2e-3},
        *({"weight_decay": decay} for decay in (0.0, 0.3)),
        {"momentum": 0.9},
    ],
}
METHODS: list[Keys] = [
    *({"type": "dspark", "loss": loss} for loss in ("l1", "kl")),
    *({"type": "dflash", "loss": loss} for loss in ("kl", "dpace")),
    {"type": "mtp", "steps": 7},
    {"type": "eagle3", "steps": 7},
]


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
            draft = train(lab := pipeline(options, seed=seed, **keys), clock)
        else:
            lab = pipeline(options, seed=seed, epochs=keys.get("epochs", options.epochs))
            draft = peer_training.train_peer(lab, peer_training.DEFAULTS | keys, clock, whole_compiled=alone)
        scores = [score(draft, lab, half) for half in (TUNING, TEST)]
        found = {"lengths": [one["length"] for one in scores], "per_position": scores[TEST]["per_position"]}
        file.write_text(json.dumps(found | {"tokens_per_s": clock.rate()}))
    result = json.loads(file.read_text())
    print(f"{side} {json.dumps(keys)}, seed {seed}: {result['lengths'][seed > 0]:.4f}", flush=True)
    return result


def tune(options: Any, side: str, many: Executor) -> Keys:
    def lengths(trials: list[Keys]) -> list[float]:
        futures = [many.submit(run, options, side, keys, 0) for keys in trials]
        return [future.result()["lengths"][TUNING] for future in futures]

    size = {"batch_tokens": options.batch_tokens}
    if side in options.tuned:
        return size | options.tuned[side]
    base, changes = BASES[side] | size, CHANGES[side][: options.changes]
    trials = [base, *(base | keys for keys in changes)]
    found = lengths(trials)
    good = reduce(or_, (changes[n] for n in np.argsort(found[1:]) if found[n + 1] > found[0]), base)
    together = [good | {"learning_rate": good["learning_rate"] * factor} for factor in (0.5, 1, 2)]
    return [*trials, *together][np.argmax([*found, *lengths(together)])]


def report(name: str, runs: list[Keys], peers: list[Keys]) -> None:
    lengths, base = ([round(result["lengths"][TEST], 4) for result in results] for results in (runs, peers))
    print(f"== {name}: {lengths}, mean {np.mean(lengths):.4f}, {change(lengths, base)}", flush=True)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--batch-tokens", type=int, default=8192)
    parser.add_argument("--changes", type=int, help="try only so many on each side")
    parser.add_argument("--tuned", type=json.loads, default={}, help="a side's keys, in place of tuning it")
    parser.add_argument("--methods", action="store_true", help="also train each of our methods to draft 7 tokens")
    options = parser.parse_args()
    size, methods = {"batch_tokens": options.batch_tokens}, METHODS * options.methods
    prepare(options, [{"type": kind} for kind in ("eagle3", "dflash", "mtp")[: 3 if methods else 1]])
    timers = {side: pool() for side in BASES if torch.cuda.is_available()}  # the others share the card

    def timed(side: str, keys: Keys, seed: int) -> Future[Keys]:
        return timers[side].submit(run, options, side, keys | {"epochs": 1}, seed, True)

    with pool(options.workers) as many:
        many.submit(int).result()  # forks, before there are threads

        def seeds(side: str, keys: Keys) -> list[Keys]:
            futures = [many.submit(run, options, side, keys, seed) for seed in range(1, options.seeds + 1)]
            return [future.result() for future in futures]

        def at_its_best(side: str) -> tuple[Keys, list[Keys]]:
            keys = tune(options, side, many)
            print(f"== {side}, tuned: {json.dumps(keys)}", flush=True)
            return keys, seeds(side, keys)

        def rate(side: str, keys: Keys, runs: list[Keys]) -> float:
            runs = [timed(side, keys, 1).result()] if timers else runs
            return float(np.median([result["tokens_per_s"] for result in runs]))

        compiling = [timed(side, size, 0) for side in timers]
        others = [many.submit(run, options, "ours", size | keys, 1) for keys in methods]
        with ThreadPoolExecutor() as sides:
            peer = sides.submit(at_its_best, "speculators")
            ours = {"by default": (size, seeds("ours", size)), "tuned": at_its_best("ours")}
        peers = peer.result()[1]
        report("speculators, tuned", peers, peers)
        for name, (_, runs) in ours.items():
            report(f"ours, {name}", runs, peers)
        wait(compiling)
        for keys, future in zip(methods, others, strict=True):
            print(f"== {json.dumps(keys)}: {future.exception() or future.result()}", flush=True)
        peer_rate = rate("speculators", size, peers)  # on a GPU, with its defaults, which are its fastest
        rates = {name: rate("ours", keys, runs) for name, (keys, runs) in ours.items()}
        print(f"== tokens/s: speculators {peer_rate:,.0f}, ours {rates}", flush=True)
        for name, (keys, runs) in ours.items():
            epochs = max(1, int(options.epochs * rates[name] / peer_rate))
            longer = runs if epochs == options.epochs else seeds("ours", keys | {"epochs": epochs})
            report(f"ours, {name}, in the same time ({epochs} epochs)", longer, peers)


if __name__ == "__main__":
    main()
