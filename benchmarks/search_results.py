"""Saves and compares drafts' acceptance counts: for each set of prompts, each answer's steps and accepted tokens."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from hs_assets.evaluation.statistics import acceptance_length, bootstrap


def save_result(file: Path, result: dict[str, Any], counts: dict[str, list[list[int]]]) -> dict[str, float]:
    """Append a line with the result, which has a `name`, and its counts. Return each set's acceptance length."""
    lengths = {group: round(float(acceptance_length(np.array(counted))), 4) for group, counted in counts.items()}
    with file.open("a") as stream:
        stream.write(json.dumps(result | lengths | {"counts": counts}) + "\n")
    return lengths


def read_results(file: Path) -> dict[str, dict[str, Any]]:
    """Return the saved results by name."""
    return {result["name"]: result for result in map(json.loads, file.read_text().splitlines())}


def compare(file: Path, baselines: dict[str, str | None]) -> None:
    """Print each result's change against its baseline, with a 95% interval from resampling the prompts in pairs."""
    results = read_results(file)
    for name, baseline in baselines.items():
        if name not in results:
            continue
        cells = []
        for group, counts in results[name]["counts"].items():
            cell = f"{group} {results[name][group]:.3f}"
            if baseline in results:
                cell += f" {_change(np.array(counts), np.array(results[baseline]['counts'][group]))}"
            cells.append(cell)
        print(f"{name}, against {baseline}: {', '.join(cells)}")


def _change(counts: np.ndarray, baseline: np.ndarray) -> str:
    change = acceptance_length(counts) / acceptance_length(baseline) - 1
    low, high = np.quantile(bootstrap(counts) / bootstrap(baseline) - 1, [0.025, 0.975])  # one seed pairs the draws
    return f"{change:+.1%} ({low:+.1%} to {high:+.1%})"
