"""Draw where the time of `benchmarks.job` goes: python -m benchmarks.plot_job job.json docs/job.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

SIDES = {"ours": "hs-assets", "peers": "The peers' ways"}
COLOURS = {"answers": "#2563eb", "tokens": "#6b7280", "states": "#059669", "draft": "#d97706", "evaluation": "#7c3aed"}
OPACITIES = {"start": 0.3, "work": 1.0}
SHORTEST_LABELLED = 10  # seconds


def main(source: str, out: str) -> None:
    results = json.loads(Path(source).read_text())
    figure, axis = plt.subplots(figsize=(11, 2.4), layout="constrained")
    for side, name in SIDES.items():
        elapsed = 0.0
        for stage, times in results[side]["stages"].items():
            for part, opacity in OPACITIES.items():
                seconds = times[part]
                bar = axis.barh(name, seconds, left=elapsed, color=COLOURS[stage], alpha=opacity)
                if seconds >= SHORTEST_LABELLED:
                    axis.bar_label(
                        bar, [f"{seconds:.0f}"], label_type="center", color="white" if part == "work" else "black"
                    )
                elapsed += seconds
    legend = [Patch(color=COLOURS[stage], label=stage) for stage in results["ours"]["stages"]]
    figure.legend(handles=legend, loc="outside right center", frameon=False)
    axis.set(xlabel="Seconds. The pale part of each stage is its start-up")
    axis.spines[["left", "right", "top"]].set_visible(False)
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
