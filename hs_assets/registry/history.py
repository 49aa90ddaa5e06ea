"""What the gate's earlier decisions mean for the next version."""

from hs_assets.registry.groups import dataset_group
from hs_assets.registry.refresh import adds_too_few_rows
from hs_assets.registry.releases import Comparison, Releases
from hs_assets.registry.versions import DraftSpec, Version
from hs_assets.store.store import Store


def best_released(releases: Releases) -> dict[str, str]:
    """Return, by dataset, the released version that scored best on it. The gate compares a candidate with each.

    A release against the gate's verdict starts afresh, or every version after it would be refused as well.
    """
    pointer = releases.pointer
    decision = releases.gate_decision(pointer.released) if pointer.released else None
    if not decision or not decision.passed:
        return {}
    not_withdrawn = {name for name in releases.versions if releases.draft_path(name) not in pointer.withdrawn}
    return {dataset: name for dataset, name in decision.best.items() if name in not_withdrawn}


def best_after(candidate: str, datasets: list[str], comparisons: list[Comparison]) -> dict[str, str]:
    """Return, by dataset, whichever of a candidate that passed and its baselines scored best on the same answers."""
    best = {}
    for dataset in datasets:
        ahead = [one for one in comparisons if one.on == dataset_group(dataset) and one.released > one.candidate]
        leader = max(ahead, key=lambda one: one.released / one.candidate, default=None)
        best[dataset] = leader.against if leader and leader.against else candidate
    return best


def is_loss(comparison: Comparison, tolerance: float) -> bool:
    """Return whether a comparison failed with a loss over the tolerance, and not merely for lack of evidence."""
    return comparison.worse or (comparison.unproven and comparison.candidate < (1 - tolerance) * comparison.released)


def refresh_lost_ground(releases: Releases, tolerance: float) -> bool:
    """Return whether the gate's last decision refused a refresh for a loss. The next version trains from scratch."""
    last = next((decision for decision in reversed(releases.decisions) if decision.gate), None)
    if not last or last.version in releases.pointer.history or not releases.versions[last.version].inputs.refresh:
        return False
    return any(is_loss(comparison, tolerance) for comparison in last.comparisons)


def standing_version(store: Store, releases: Releases, asked: DraftSpec, min_new_share: float) -> Version | None:
    """Return the newest version if so few rows are new since then that the sensor should wait for more."""
    if not releases.versions:
        return None
    newest = list(releases.versions.values())[-1]
    released = releases.released.inputs if releases.released else None
    return newest if adds_too_few_rows(store, asked, newest.inputs, released, min_new_share) else None
