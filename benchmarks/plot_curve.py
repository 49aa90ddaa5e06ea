"""Draw acceptance length against data and GPU time: python -m benchmarks.plot_curve benchmarks/curve.csv docs/curve.png

The table holds results of `benchmarks.search` for SmolLM2-135M on an H100. docs/methods.md gives the method.
"""

import csv
import sys
from itertools import groupby
from pathlib import Path

import matplotlib.pyplot as plt

CORPUS_CONVERSATIONS = 17_067
CORPUS_TRAINED_TOKENS = 5_178_179  # in one epoch
CORPUS_SECONDS = 103  # of work, for its answers and its states
DEFAULT_EPOCHS = "3"
STYLES = {
    "EAGLE3": {"color": "#2563eb", "marker": "o"},
    "DFlash 2": {"color": "#d97706", "marker": "o"},
    "speculators, tuned": {"color": "#374151", "marker": "x", "linestyle": ""},
    "speculators, by default": {"color": "#9ca3af", "marker": "s", "linestyle": ""},
}


def gpu_seconds(row: dict[str, str]) -> float:
    """Return the seconds of work for a draft's answers, states and training, at the rates of the whole corpus."""
    training = int(row["epochs"]) * CORPUS_TRAINED_TOKENS / float(row["tokens_per_second"])
    return (CORPUS_SECONDS + training) * int(row["conversations"]) / CORPUS_CONVERSATIONS


def main(source: str, out: str) -> None:
    figure, (by_data, by_time) = plt.subplots(1, 2, figsize=(11, 3.6), sharey=True, layout="constrained")
    for draft, group in groupby(csv.DictReader(Path(source).read_text().splitlines()), lambda row: row["draft"]):
        rows = list(group)
        data = [(int(row["conversations"]), float(row["mt_bench"])) for row in rows if row["epochs"] == DEFAULT_EPOCHS]
        times = [(gpu_seconds(row), float(row["mt_bench"])) for row in rows]
        by_data.plot(*zip(*data, strict=True), label=draft, **STYLES[draft])
        by_time.plot(*zip(*times, strict=True), **STYLES[draft])
    by_data.set(xscale="log", xlabel="Conversations", ylabel="Predicted acceptance length on MT-Bench")
    by_data.set_xticks([1000, 4000, 16_000], ["1,000", "4,000", "16,000"])
    by_data.minorticks_off()
    by_data.legend(frameon=False)
    by_time.set(xlabel="Seconds on an H100 for answers, states and training, without start-up", xlim=0)
    for axis in (by_data, by_time):
        axis.spines[["right", "top"]].set_visible(False)
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
