"""How often the gate releases a worse or a better draft, and how far losses add up over 30 nights.

    python -m benchmarks.gate

The gate's own test decides. In place of the scorer it gets counts drawn from gate_counts.csv, which holds what three
real drafts got accepted on many answers to each of many prompts. `benchmarks.gate_counts` wrote that file.
"""

import argparse
from pathlib import Path

import numpy as np

from hs_assets.evaluation.evidence import Answer, Check, compare, failures, schedule
from hs_assets.recipe.release import ReleaseSettings
from hs_assets.registry.groups import dataset_group
from hs_assets.registry.history import best_after, is_loss
from hs_assets.registry.releases import Comparison

COUNTS = Path(__file__).with_name("gate_counts.csv")
SETTINGS = ReleaseSettings()
ROWS = (5, 50, 500)
CHANGES = (-0.05, -0.02, 0.0, 0.03)
NIGHTS = 30
NIGHTLY_CHANGE, NIGHTLY_SPREAD = -0.007, 0.005  # of a refresh's true acceptance length, against its parent's
SCRATCH_SPREAD = 0.01  # of a draft trained from scratch, around the first draft's
DATASET = "main"


def read_pairs() -> dict[str, np.ndarray]:
    """Return, for each kind of candidate, [prompts, answers, 2, 2]: its steps and accepted tokens, and the first's."""
    table = np.genfromtxt(COUNTS, delimiter=",", names=True)
    prompts = len(np.unique(table["prompt"]))

    def counts(draft: str) -> np.ndarray:
        return np.stack([table[f"{draft}_steps"], table[f"{draft}_accepted"]], 1).reshape(prompts, -1, 2)

    return {kind: np.stack([counts(kind), counts("first")], 2) for kind in ("refresh", "scratch")}


def true_lengths(pair: np.ndarray) -> np.ndarray:
    """Return both drafts' acceptance lengths over all prompts, each of which weighs the same."""
    answered = (pair[..., 0] > 0).all(-1)
    means = (pair * answered[..., None, None]).sum(1) / answered.sum(1).clip(1)[:, None, None]
    steps, accepted = means.sum(0).T
    return 1 + accepted / steps


def draw(pair: np.ndarray, rows: int, random: np.random.Generator) -> np.ndarray:
    """Return the counts of every answer that the gate may ask for. Rows and answers are drawn with replacement."""
    drawn = random.integers(len(pair), size=rows)
    prompts = drawn[[prompt for prompt, _ in schedule(range(rows), SETTINGS.samples)]]
    return pair[prompts, random.integers(pair.shape[1], size=len(prompts))]


def scaled(counts: np.ndarray, factor: float | np.ndarray) -> np.ndarray:
    """Return [answers, 2] counts whose acceptance lengths are `factor` times as long."""
    steps = counts[:, 0]
    return np.stack([steps, factor * counts.sum(1) - steps], 1)


def decide(
    candidate: np.ndarray, baselines: dict[str, np.ndarray], rows: int, in_rounds: bool = True
) -> list[Comparison]:
    """Return the gate's comparisons, given each draft's counts on the answers of `draw`."""
    answers = schedule(range(rows), SETTINGS.samples)
    place = {answer: number for number, answer in enumerate(answers)}

    def score(asked: list[Answer]) -> dict[str, np.ndarray]:
        places = [place[answer] for answer in asked]
        return {name: np.stack([candidate[places], counts[places]], 1) for name, counts in baselines.items()}

    checks = [Check(dataset_group(DATASET), baseline, range(rows)) for baseline in baselines]
    return compare([answers], checks, score, SETTINGS.tolerance, in_rounds)


def releases(pair: np.ndarray, rows: int, change: float, trials: int, in_rounds: bool = True) -> tuple[int, float]:
    """Return in how many trials a candidate is released, and the mean number of answers that it took.

    The baseline's length is scaled by one factor on every answer. That sets the true `change`, and leaves the real
    spread between prompts and between answers.
    """
    random = np.random.default_rng(rows)
    candidate, first = true_lengths(pair)
    released, answers = 0, 0
    for _ in range(trials):
        counts = draw(pair, rows, random)
        baseline = scaled(counts[:, 1], candidate / first / (1 + change))
        [comparison] = decide(counts[:, 0], {"released": baseline}, rows, in_rounds)
        released += not failures([comparison])
        answers += comparison.answers or 0
    return released, answers / trials


def nights(pairs: dict[str, np.ndarray], rows: int, random: np.random.Generator) -> tuple[float, float, int]:
    """Return the furthest fall under the best released draft, as measured and in truth, and the number of releases.

    As in the product, the held-out rows and their answers are the same every night. Each version has its own luck on
    them: the real ratios between two drafts on other prompts, taken so that two versions differ as much as those did.
    """
    base = draw(pairs["refresh"], rows, random)[:, 1]

    def version(kind: str, length: float) -> np.ndarray:
        counts = draw(pairs[kind], rows, random)
        lengths = 1 + counts[..., 1] / counts[..., 0].clip(1)
        candidate, first = true_lengths(pairs[kind])
        ratios = np.where(counts[..., 0].all(1), lengths[:, 0] / lengths[:, 1] * first / candidate, 1)
        return scaled(base, length * ratios ** (0.5**0.5))

    truths, counts = {"0": 1.0}, {"0": version("scratch", 1.0)}  # of the released versions, in order
    released = best = "0"
    from_scratch = False
    for night in map(str, range(1, NIGHTS + 1)):
        if from_scratch:
            length = random.normal(1, SCRATCH_SPREAD)
        else:
            length = truths[released] * random.normal(1 + NIGHTLY_CHANGE, NIGHTLY_SPREAD)
        candidate = version("scratch" if from_scratch else "refresh", length)
        comparisons = decide(candidate, {name: counts[name] for name in (released, best)}, rows)
        from_scratch = not from_scratch and any(is_loss(one, SETTINGS.tolerance) for one in comparisons)
        if not failures(comparisons):
            truths[night], counts[night] = length, candidate
            released, best = night, best_after(night, [DATASET], comparisons)[DATASET]
    figures = [table.sum() / table[:, 0].sum() for table in counts.values()]
    return _furthest_fall(figures), _furthest_fall(list(truths.values())), len(truths) - 1


def _furthest_fall(lengths: list[float]) -> float:
    return float(1 - (lengths / np.maximum.accumulate(lengths)).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--months", type=int, default=100, help="runs of 30 nights")
    options = parser.parse_args()
    pairs = read_pairs()
    for kind, pair in pairs.items():
        print("The {} draft's real acceptance length is {:.3f}, against {:.3f}.".format(kind, *true_lengths(pair)))
    for in_rounds in (True, False):
        print(f"\nReleases in {options.trials:,} trials, {'in rounds' if in_rounds else 'in one round'} (mean answers)")
        print(f"| Spread of | Held-out rows | {' | '.join(f'{change:+.0%}' for change in CHANGES)} |")
        for kind, pair in pairs.items():
            for rows in ROWS:
                found = [releases(pair, rows, change, options.trials, in_rounds) for change in CHANGES]
                print(f"| {kind} | {rows} | {' | '.join(f'{n:,} ({answers:.0f})' for n, answers in found)} |")
    print(f"\n{options.months} runs of {NIGHTS} nights")
    print("| Held-out rows | Figure fell over 2% | Furthest | Truly fell over 2% | Furthest | Mean releases |")
    for rows in ROWS:
        random = np.random.default_rng(rows)
        *falls, counts = np.array([nights(pairs, rows, random) for _ in range(options.months)]).T
        cells = [f"{(fall > 0.02).sum()} | {fall.max():.1%}" for fall in falls]
        print(f"| {rows} | {' | '.join(cells)} | {counts.mean():.1f} |")


if __name__ == "__main__":
    main()
