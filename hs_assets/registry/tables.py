"""A recipe's versions, their acceptance lengths and their datasets, as pandas tables.

pandas is imported inside the functions, so that commands which need no table start quickly.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from hs_assets.registry.eval_reports import EvaluationReport
from hs_assets.registry.refresh import count_rows
from hs_assets.registry.releases import Releases, last_reports
from hs_assets.registry.speeds import fastest, speedups
from hs_assets.registry.versions import DraftSpec, PinnedChunk, Version
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Store

if TYPE_CHECKING:
    import pandas as pd

VERSION_COLUMNS = {
    "parent": "string",
    "method": "string",
    "rows": "int64",
    "new_rows": "Int64",
    "trained": "bool",
    "released": "bool",
    "was_released": "bool",
    "rolled_back": "bool",
    "passed": "boolean",
    "why": "string",
    "decided_at": "datetime64[us, UTC]",
    "acceptance_length": "float64",
    "predicted_length": "float64",
    "served_length": "float64",
    "speedup": "float64",
}


def version_table(releases: Releases, evaluation_of: Callable[[DraftSpec], EvaluationReport]) -> "pd.DataFrame":
    """Return a row for each version, oldest first, indexed by its name. What is not known is NA.

    After VERSION_COLUMNS come the acceptance lengths by group of prompts, in columns such as "length: dataset chats".
    """
    import pandas as pd

    rows = releases.store.each(lambda version: _row(releases, version, evaluation_of), releases.versions.values())
    index = pd.Index(list(releases.versions), name="version")
    table = pd.DataFrame(rows, index=index, columns=list(VERSION_COLUMNS)).astype(VERSION_COLUMNS)
    lengths = length_table(reported_lengths(releases, list(releases.versions)))
    return table.join(lengths.add_prefix("length: "))


def reported_lengths(releases: Releases, versions: list[str]) -> dict[str, dict[str, float]]:
    """Return the acceptance lengths by group of prompts, for each of these versions that has a report."""
    reports = last_reports(releases.store, releases.recipe)
    reported = [version for version in versions if version in reports]
    lengths = releases.store.each(lambda version: reports[version].manifest().facts["lengths"], reported)
    return dict(zip(reported, lengths, strict=True))


def length_table(lengths: Mapping[str, Mapping[str, float]]) -> "pd.DataFrame":
    """Return acceptance lengths with a row for each version and a column for each group of prompts."""
    import pandas as pd

    return pd.DataFrame(list(lengths.values()), index=pd.Index(list(lengths), name="version"), dtype="float64")


def dataset_table(store: Store, inputs: DraftSpec) -> "pd.DataFrame":
    """Return the `rows` that a version uses of each dataset, and its `weight`, indexed by the dataset's name."""
    import pandas as pd

    stages = {"answers": inputs.tokens.answers, "tokens": inputs.tokens.fingerprint}

    def used_rows(chunk: PinnedChunk) -> int:
        unused = set(chunk.absent)
        for stage, fingerprint in stages.items():
            if manifest := fingerprint and Artifact(store, paths.chunk(stage, fingerprint, chunk.digest)).committed():
                unused |= {drop["row"] for drop in manifest.facts.get("drops", ())}
        return chunk.rows - len(unused)

    rows = store.each(lambda chunk: (chunk.dataset, used_rows(chunk), chunk.weight), inputs.chunks)
    chunks = pd.DataFrame(rows, columns=["dataset", "rows", "weight"])
    return chunks.groupby("dataset").agg({"rows": "sum", "weight": "first"})


def _row(
    releases: Releases, version: Version, evaluation_of: Callable[[DraftSpec], EvaluationReport]
) -> dict[str, Any]:
    inputs = version.inputs
    draft = inputs.draft(releases.store)
    decision = releases.gate_decision(version.name)
    report = evaluation_of(inputs)
    best = fastest(speedups(report.speeds))
    return {
        "parent": version.parent,
        "method": inputs.settings.type,
        "rows": count_rows(inputs),
        "new_rows": inputs.refresh.new_rows if inputs.refresh else None,
        "trained": draft.committed() is not None,
        "released": releases.pointer.released == version.name,
        "was_released": any(pointer.released == version.name for pointer in releases.decisions),
        "rolled_back": draft.path in releases.pointer.withdrawn,
        "passed": decision.passed if decision else None,
        "why": decision.why if decision else None,
        "decided_at": decision.time if decision else None,
        "acceptance_length": report.figures["length"] if report.figures else None,
        "predicted_length": report.predicted["length"] if report.predicted else None,
        "served_length": report.served["length"] if report.served else None,
        "speedup": best["speedup"] if best else None,
    }
