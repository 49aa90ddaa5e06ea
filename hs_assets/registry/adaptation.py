"""How much data a draft gets to follow new weights of its target: a share at first, and more while that pays."""

import math
from collections import defaultdict

from hs_assets.registry.groups import ALL_PROMPTS
from hs_assets.registry.releases import Releases, last_reports
from hs_assets.registry.versions import DraftSpec, PinnedChunk, Version

SHORTFALL = 0.03  # of the earlier acceptance length, within which it counts as regained. The evaluation is that noisy
MIN_GAIN = 0.02  # that a round must bring for another to follow
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # the fractions of its multiples are spread evenly, however many are taken


def chunks_to_leave_out(asked: DraftSpec, optional: set[str], share: float) -> set[str]:
    """Return the digests of the `optional` chunks that are not needed for a share of each dataset's optional rows.

    The chunks that stay are spread evenly over the dataset, and a larger share keeps all those of a smaller one.
    """
    datasets: dict[str, list[PinnedChunk]] = defaultdict(list)
    for chunk in asked.leaving_out(()).chunks:
        if chunk.digest in optional:
            datasets[chunk.dataset].append(chunk)
    needed = set()
    for chunks in datasets.values():
        missing_rows = share * sum(map(_present_rows, chunks))
        for chunk in sorted(chunks, key=lambda chunk: (int(chunk.key) + 1) * GOLDEN_RATIO % 1):
            if missing_rows <= 0:
                break
            needed.add(chunk.digest)
            missing_rows -= _present_rows(chunk)
    return optional - needed


def reported_length(releases: Releases, version: Version) -> float | None:
    """Return the acceptance length in the version's report, if it has one."""
    report = last_reports(releases.store, releases.recipe).get(version.name)
    return report.manifest().facts["lengths"].get(ALL_PROMPTS) if report else None


def needs_more_data(releases: Releases, version: Version) -> bool:
    """Return whether an adapted draft is still short of its earlier acceptance length, and more data is likely to help.

    It is false until the gate has judged the version, and after a rollback of it.
    """
    adaptation = version.inputs.adaptation
    decision = releases.gate_decision(version.name)
    if not adaptation or not adaptation.goal or not version.inputs.left_out or not decision:
        return False
    if releases.draft_path(version.name) in releases.pointer.withdrawn:
        return False
    length = reported_length(releases, version)
    if length is None or length >= (1 - SHORTFALL) * adaptation.goal:
        return False
    pairs = [(one.candidate, one.released) for one in decision.comparisons if one.on == ALL_PROMPTS]
    if not pairs and (before := _length_of_round_before(releases, version)):  # it was refused before any comparison
        pairs = [(length, before)]
    return all(after >= (1 + MIN_GAIN) * before for after, before in pairs)


def _length_of_round_before(releases: Releases, version: Version) -> float | None:
    """Return the reported acceptance length of the version before this one, if that was made for the same weights."""
    names = list(releases.versions)
    before = releases.versions[names[names.index(version.name) - 1]]  # an adaptation is never the first version
    return reported_length(releases, before) if before.inputs.states.weights == version.inputs.states.weights else None


def _present_rows(chunk: PinnedChunk) -> int:
    return chunk.rows - len(chunk.absent)
