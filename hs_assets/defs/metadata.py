"""What a materialization shows in the UI. It holds no text of a row, since Dagster's log outlives a removed row."""

from collections import Counter
from itertools import groupby, islice
from typing import Any

import dagster as dg
import numpy as np

from hs_assets.conversations.catalog import Snapshot
from hs_assets.defs.logs import QUOTE
from hs_assets.pipeline.drafts import Drafts
from hs_assets.registry.releases import Pointer
from hs_assets.registry.versions import Version
from hs_assets.release.documents import escape_markdown
from hs_assets.store.artifacts import Artifact, Manifest
from hs_assets.store.fingerprints import fingerprint
from hs_assets.tokens.chunks import read_samples
from hs_assets.utils.secrets import redact

BARS = "▁▂▃▄▅▆▇█"
NO_RELEASE = "none"
CURVE_WIDTH = 50
SAMPLE_CHARACTERS = 2000
CAPTURE_ERRORS = ("layer_error", "norm_error", "logprob_error")
COUNTS = ("rows", "samples", "tokens", "answer_tokens", "steps", "ranks", "gradient_norm")


def data_version(path: str) -> str:
    """Of a result, or of the folder of a stage's chunks. The planner takes a partition with another for missing."""
    return fingerprint(path)


def snapshot_fingerprint(snapshot: Snapshot) -> str:
    return fingerprint(snapshot.model_dump())


def of_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    account = snapshot.account
    places = {reason: [QUOTE.sub(r"\1", e) for e in own] for reason, own in account.examples.items()}
    return {
        "rows_read": account.read,
        "rows": account.kept,
        "chunks": len(snapshot.chunks),
        "dropped": account.read - account.kept,
        "drops": dg.MetadataValue.json(account.dropped),
        "drop_examples": dg.MetadataValue.json(places),
    }


def of_artifact(artifact: Artifact, manifest: Manifest) -> dict[str, Any]:
    facts = manifest.facts
    metadata = {
        "path": dg.MetadataValue.path(artifact.store.url(f"{artifact.path}/{manifest.writer}")),
        "bytes": manifest.bytes,
        "seconds": round(manifest.seconds, 2),
        **{name: facts[name] for name in COUNTS if name in facts},
    }
    if "tokens" in facts:
        metadata["tokens_per_second"] = round((facts["tokens"] - facts.get("resumed_tokens", 0)) / manifest.seconds)
    if "drops" in facts:
        reasons = dg.MetadataValue.json(dict(Counter(drop["reason"] for drop in facts["drops"])))
        metadata |= {"dropped": len(facts["drops"]), "drops": reasons, "truncated": len(facts["truncated"])}
    if "codec_error" in facts:
        metadata["codec_error"] = max(facts["codec_error"])
    if "loss_curve" in facts:
        curve = facts["loss_curve"]
        metadata |= {"loss": curve[-1], "loss_plot": _plot(curve), "loss_curve": dg.MetadataValue.json(curve)}
    if "engine" in facts:
        metadata["engine"] = facts["engine"]
    if "out_of_memory" in facts:
        metadata["samples_out_of_memory"] = len(facts["out_of_memory"])
    if "cut" in facts:
        metadata["answers_cut"] = len(facts["cut"])
    metadata |= {f"capture_check_{name}": value for name, value in facts.get("capture_check", {}).items()}
    for kind in ("predicted", "served"):
        if figures := facts.get(kind):
            metadata[f"{kind}_length"] = figures["length"]
            metadata[f"{kind}_per_position"] = dg.MetadataValue.json(figures["per_position"])
            metadata[f"{kind}_acceptance"] = _bars(figures["per_position"])
    if facts.get("served"):
        metadata |= {name: dg.MetadataValue.json(facts[name]) for name in ("served", "speeds")}
    return metadata


def of_released(drafts: Drafts) -> dict[str, Any]:
    """Return the released version and the folder of its draft, which is what an asset that deploys goes by."""
    folder = drafts.released_folder()
    shown: dict[str, Any] = {"released": drafts.releases.pointer.released or NO_RELEASE}
    return shown | ({"path": dg.MetadataValue.path(folder)} if folder else {})


def of_release(drafts: Drafts, version: Version) -> dict[str, Any]:
    """Return what is released after the gate's decision on a version, and apart from that the version's own files."""
    draft = drafts.describe(version)
    paths = {"candidate_path": draft["path"], "report": draft["report"], "model_card": draft["card"]}
    return of_released(drafts) | {name: dg.MetadataValue.path(path) for name, path in paths.items()}


def served_check(version: str, finding: str, passed: bool) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(passed=passed, description=escape_markdown(redact(f"{version}: {finding}")))


def gate_check(decision: Pointer) -> dg.AssetCheckResult:
    """The UI reads a description as Markdown, and a category's name is a dataset's text."""
    return dg.AssetCheckResult(
        passed=decision.passed,
        description=escape_markdown(
            f"{decision.version} {'passed' if decision.passed else 'is not released'}. {decision.why}"
        ),
        metadata={"comparisons": dg.MetadataValue.json([own.model_dump() for own in decision.comparisons])},
    )


def masked_sample(artifact: Artifact, tokenizer: Any) -> dict[str, Any]:
    """A chunk's first sample in outline: its special tokens, the number of others, and ⟦ ⟧ around what is trained."""
    for sample in islice(read_samples(artifact), 1):
        ids, text = sample.input_ids.tolist(), ""
        special = {token for token in set(ids) if not tokenizer.decode([token], skip_special_tokens=True)}
        for trained, pairs in groupby(zip(ids, sample.loss_mask, strict=True), lambda pair: pair[1]):
            stretches = groupby((token for token, _ in pairs), special.__contains__)
            words = (tokenizer.decode(list(own)) if shown else f"({len(list(own))})" for shown, own in stretches)
            text += ("⟦{}⟧" if trained else "{}").format("".join(words))
        return {"sample": dg.MetadataValue.text(text[:SAMPLE_CHARACTERS] + "…" * (len(text) > SAMPLE_CHARACTERS))}
    return {}


def _plot(values: list[float]) -> str:
    shown = [float(np.mean(span)) for span in np.array_split(values, min(CURVE_WIDTH, len(values)))]
    heights = np.nan_to_num(np.interp(shown, (min(shown), max(shown)), (0, len(BARS) - 1)))
    return f"{values[0]:.3g} {''.join(BARS[round(height)] for height in heights)} {values[-1]:.3g}"


def _bars(shares: list[float]) -> dg.MetadataValue:
    rows = (f"| {position} | {share:.1%} | {'█' * round(20 * share)} |" for position, share in enumerate(shares, 1))
    return dg.MetadataValue.md("\n".join(["| Position | Accepted | |", "|--:|--:|:--|", *rows]))


def capture_check(manifests: dict[str, Manifest]) -> dg.AssetCheckResult:
    """For a step's chunks. One that failed was never committed, so this can only warn of one that went unchecked."""
    checks = {key: m.facts.get("capture_check", {}) for key, m in manifests.items() if m.facts["tokens"]}
    errors = {name: [check[name] for check in checks.values() if name in check] for name in CAPTURE_ERRORS}
    missing = [name for name, values in errors.items() if len(values) < len(checks)]
    return dg.AssetCheckResult(
        passed=not missing,
        severity=dg.AssetCheckSeverity.WARN if missing else dg.AssetCheckSeverity.ERROR,
        description=f"Not measured for this target: {', '.join(missing)}." if missing else None,
        metadata={"chunks": dg.MetadataValue.json(checks)} | {name: max(v) for name, v in errors.items() if v},
    )
