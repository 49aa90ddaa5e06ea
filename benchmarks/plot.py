"""Draw the results of `benchmarks.speed`: python -m benchmarks.plot speed.json docs/speed.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

OURS, THEIRS = "#2563eb", "#9ca3af"


def main(source: str, out: str) -> None:
    results = json.loads(Path(source).read_text())
    capture, plain, peer = (results[name] for name in ("capture", "one_at_a_time", "speculators"))
    limit = capture["tokens_per_s"] * plain["matmul_flops"] / capture["flops"]
    panels = {
        "Capture, tokens/s": {
            "one at a time": plain["tokens_per_s"],
            "hs-assets": capture["tokens_per_s"],
            "limit": limit,
        },
        **{
            f"Training with {name}, tokens/s": {
                "speculators": peer[name.lower()]["tokens_per_s"],
                "hs-assets": results[job]["settled_tokens_per_s"],
            }
            for name, job in (("Muon", "training"), ("AdamW", "training_adamw"))
        },
        "Bytes per token": {"bfloat16": plain["bytes_per_token"], "hs-assets": capture["bytes_per_token"]},
    }
    figure, axes = plt.subplots(1, len(panels), figsize=(12, 3), layout="constrained")
    for axis, (title, bars) in zip(axes, panels.items(), strict=True):
        drawn = axis.bar(bars.keys(), bars.values(), color=[OURS if name == "hs-assets" else THEIRS for name in bars])
        axis.bar_label(drawn, fmt="{:,.0f}")
        axis.set(title=title, yticks=[], ymargin=0.12)
        axis.spines[["left", "right", "top"]].set_visible(False)
    figure.suptitle(f"Qwen3-8B's shape on one {capture['card']}")
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
