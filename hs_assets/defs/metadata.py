"""What a materialization shows in the UI."""

from collections import Counter
from typing import Any

import dagster as dg

from hs_assets.conversations.ingest import Snapshot
from hs_assets.store.artifacts import Artifact, Manifest
from hs_assets.store.fingerprints import fingerprint

FINGERPRINT = "fingerprint"  # the planner takes a materialization with another one for missing
COUNTS = ("rows", "samples", "tokens", "answer_tokens", "steps")


def snapshot_fingerprint(snapshot: Snapshot) -> str:
    return fingerprint(snapshot.model_dump())


def of_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    account = snapshot.account
    return {
        FINGERPRINT: snapshot_fingerprint(snapshot),
        "rows_read": account.read,
        "rows": account.kept,
        "chunks": len(snapshot.chunks),
        "dropped": account.read - account.kept,
        "drops": dg.MetadataValue.json(account.dropped),
        "drop_examples": dg.MetadataValue.json(account.examples),
    }


def of_artifact(artifact: Artifact, manifest: Manifest) -> dict[str, Any]:
    facts = manifest.facts
    metadata = {
        FINGERPRINT: artifact.path,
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
        metadata |= {"loss": facts["loss_curve"][-1], "loss_curve": dg.MetadataValue.json(facts["loss_curve"])}
    if "predicted" in facts:
        metadata["predicted_length"] = facts["predicted"]["length"]
        metadata["predicted_per_position"] = dg.MetadataValue.json(facts["predicted"]["per_position"])
    return metadata
