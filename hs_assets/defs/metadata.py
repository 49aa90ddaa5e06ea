"""What a materialization shows in the UI. It holds no text of a row, since Dagster's log outlives a removed row."""

from collections import Counter
from typing import Any

import dagster as dg
import numpy as np

from hs_assets.conversations.catalog import Snapshot
from hs_assets.defs.logs import without_quotes
from hs_assets.release.documents import escape_markdown
from hs_assets.stages.base import CheckResult, Location
from hs_assets.store.artifacts import Artifact, Manifest
from hs_assets.store.fingerprints import fingerprint
from hs_assets.utils.secrets import redact

BARS = "▁▂▃▄▅▆▇█"
CURVE_WIDTH = 50
COUNTS = ("rows", "samples", "tokens", "answer_tokens", "steps", "ranks", "gradient_norm")


def data_version(path: str) -> str:
    """Return the data version of a result, or of a stage's folder of chunks. A partition with another is missing."""
    return fingerprint(path)


def snapshot_fingerprint(snapshot: Snapshot) -> str:
    """Return the data version of a `source` asset."""
    return fingerprint(snapshot.model_dump())


def of_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    """Return how many rows were read, kept and dropped, with the places of examples."""
    stats = snapshot.account
    places = {reason: list(map(without_quotes, examples)) for reason, examples in stats.examples.items()}
    return {
        "rows_read": stats.read,
        "rows": stats.kept,
        "chunks": len(snapshot.chunks),
        "dropped": stats.read - stats.kept,
        "drops": dg.MetadataValue.json(stats.dropped),
        "drop_examples": dg.MetadataValue.json(places),
    }


def of_artifact(artifact: Artifact, manifest: Manifest, computed_earlier: bool = False) -> dict[str, Any]:
    """Return a result's place, size and timing, and whichever figures its manifest has."""
    facts = manifest.facts
    return {
        "path": dg.MetadataValue.path(artifact.store.url(f"{artifact.path}/{manifest.writer}")),
        "bytes": manifest.bytes,
        **_timing(manifest, computed_earlier),
        **{name: facts[name] for name in COUNTS if name in facts},
        **_chunk_figures(facts),
        **_draft_figures(facts),
    }


def of_production(summary: dict[str, Any]) -> dict[str, Any]:
    """Return the acceptance of production's latest window beside the evaluation's. Dagster plots the numbers."""
    shown = for_dagster({name: summary[name] for name in ("version", "steps", "acceptance_length", "expected_length")})
    return shown | {name: dg.MetadataValue.json(summary[name]) for name in ("per_position", "expected_per_position")}


def for_dagster(values: dict[str, Any]) -> dict[str, Any]:
    """Return a stage's metadata with its locations marked as paths, and without the entries that are None."""
    return {
        name: dg.MetadataValue.path(str(value)) if isinstance(value, Location) else value
        for name, value in values.items()
        if value is not None
    }


def check_result(result: CheckResult) -> dg.AssetCheckResult:
    """Return a stage's check result for Dagster. The UI reads Markdown, and a description may hold a dataset's text."""
    return dg.AssetCheckResult(
        passed=result.passed,
        severity=dg.AssetCheckSeverity.WARN if result.is_warning else dg.AssetCheckSeverity.ERROR,
        description=escape_markdown(redact(result.description)) if result.description else None,
        metadata=result.metadata,
    )


def _timing(manifest: Manifest, computed_earlier: bool) -> dict[str, Any]:
    """Return the time and the rate. Those of a result that the step only reports have other names, and other plots."""
    timing = {"seconds": round(manifest.seconds, 2)}
    if "tokens" in manifest.facts:
        tokens = manifest.facts["tokens"] - manifest.facts.get("resumed_tokens", 0)
        timing["tokens_per_second"] = round(tokens / manifest.seconds)
    if computed_earlier:
        return {"computed_earlier": True} | {f"earlier_{name}": value for name, value in timing.items()}
    return timing


def _chunk_figures(facts: dict[str, Any]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    if "drops" in facts:
        reasons = Counter(drop["reason"] for drop in facts["drops"])
        figures["dropped"] = len(facts["drops"])
        figures["drops"] = dg.MetadataValue.json(dict(reasons))
        figures["truncated"] = len(facts.get("truncated", ()))
    if "cut" in facts:
        figures["answers_cut"] = len(facts["cut"])
    if "engine" in facts:
        figures["engine"] = facts["engine"]
    if "codec_error" in facts:
        figures["codec_error"] = max(facts["codec_error"])
    return figures | {f"capture_check_{name}": value for name, value in facts.get("capture_check", {}).items()}


def _draft_figures(facts: dict[str, Any]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    if "loss_curve" in facts:
        curve = facts["loss_curve"]
        figures |= {"loss": curve[-1], "loss_plot": _sparkline(curve), "loss_curve": dg.MetadataValue.json(curve)}
    if "out_of_memory" in facts:
        figures["samples_out_of_memory"] = len(facts["out_of_memory"])
    for kind in ("predicted", "served"):
        if acceptance := facts.get(kind):
            figures[f"{kind}_length"] = acceptance["length"]
            figures[f"{kind}_per_position"] = dg.MetadataValue.json(acceptance["per_position"])
            figures[f"{kind}_acceptance"] = _acceptance_table(acceptance["per_position"])
    if facts.get("served"):
        figures |= {name: dg.MetadataValue.json(facts[name]) for name in ("served", "speeds")}
    return figures


def _sparkline(values: list[float]) -> str:
    means = [float(np.mean(part)) for part in np.array_split(values, min(CURVE_WIDTH, len(values)))]
    heights = np.nan_to_num(np.interp(means, (min(means), max(means)), (0, len(BARS) - 1)))
    return f"{values[0]:.3g} {''.join(BARS[round(height)] for height in heights)} {values[-1]:.3g}"


def _acceptance_table(shares: list[float]) -> dg.MetadataValue:
    rows = (f"| {position} | {share:.1%} | {'█' * round(20 * share)} |" for position, share in enumerate(shares, 1))
    return dg.MetadataValue.md("\n".join(["| Position | Accepted | |", "|--:|--:|:--|", *rows]))
