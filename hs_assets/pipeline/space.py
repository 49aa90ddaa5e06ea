"""Computes how many bytes the hidden states take, and checks that the disk has room for them."""

import shutil
from pathlib import Path

from rich.filesize import decimal

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.store.artifacts import Artifact
from hs_assets.store.specs import StateSpec
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError

ID_AND_MASK_BYTES = 8  # for each token: two int32 values
CALIBRATION_BYTES = 8  # for each channel of each chunk: two float32 values


def state_bytes(spec: StateSpec, tokens: float, chunks: int) -> int:
    """Return the stored size of the states of that many tokens, in that many chunks."""
    from hs_assets.states.shards import codec_of

    per_token = codec_of(spec).bytes_per_token + ID_AND_MASK_BYTES
    per_chunk = CALIBRATION_BYTES * spec.shape[0] * spec.shape[1]
    return round(tokens * per_token + chunks * per_chunk)


def stored_bytes(pipeline: Pipeline) -> int:
    """Return the size of the recipe's states that are in the store already."""
    digests = [chunk.digest for source in pipeline.sources for chunk in pipeline.chunks(source)]
    manifests = pipeline.store.each(Artifact.committed, [pipeline.artifact("states", digest) for digest in digests])
    return sum(manifest.bytes for manifest in manifests if manifest)


def free_bytes(store: Store) -> int | None:
    """Return the free space on the store's disk, or None for an object store."""
    if not store.is_local:
        return None
    root = Path(store.url(""))
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    return shutil.disk_usage(existing).free


def require_room(pipeline: Pipeline, tokens: int, chunks: int) -> None:
    """Raise a UserError if capturing that many tokens would fill the disk."""
    needed = state_bytes(pipeline.states, tokens, chunks)
    free = free_bytes(pipeline.store)
    if free is not None and needed > free:
        smaller = "states.keep: false" + ("" if pipeline.states.codec == "int4" else " or states.codec: int4")
        raise UserError(
            f"The states still to be captured take {decimal(needed)}, and {pipeline.store.url('')} has "
            f"{decimal(free)} free. Make room, point HS_ASSETS_STORE elsewhere, lower a dataset's limit, "
            f"or set {smaller}."
        )
