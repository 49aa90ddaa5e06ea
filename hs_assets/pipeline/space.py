"""The bytes that states take, and the room for them."""

import shutil
from pathlib import Path

from rich.filesize import decimal

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.store.artifacts import Artifact
from hs_assets.store.specs import StateSpec
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError


def state_bytes(spec: StateSpec, tokens: float, chunks: int) -> int:
    from hs_assets.states.shards import codec_of

    ids_and_mask, calibration = 8, 2 * 4 * spec.shape[0] * spec.shape[1]
    return round(tokens * (codec_of(spec).bytes_per_token + ids_and_mask) + chunks * calibration)


def stored_bytes(pipeline: Pipeline) -> int:
    own = [pipeline.artifact("states", c.digest) for source in pipeline.sources for c in pipeline.chunks(source)]
    return sum(manifest.bytes for manifest in pipeline.store.each(Artifact.committed, own) if manifest)


def free_bytes(store: Store) -> int | None:
    """None for an object store, which does not say."""
    if "://" in (root := store.url("")):
        return None
    return shutil.disk_usage(next(folder for folder in (Path(root), *Path(root).parents) if folder.exists())).free


def require_room(pipeline: Pipeline, tokens: int, chunks: int) -> None:
    """Refuse to begin capturing that many tokens if the disk would fill on the way."""
    needed, free = state_bytes(pipeline.states, tokens, chunks), free_bytes(pipeline.store)
    if free is not None and needed > free:
        smaller = "states.keep: false" + ("" if pipeline.states.codec == "int4" else " or states.codec: int4")
        raise UserError(
            f"The states still to be captured take {decimal(needed)}, and {pipeline.store.url('')} has "
            f"{decimal(free)} free. Make room, point HS_ASSETS_STORE elsewhere, lower a dataset's limit, "
            f"or set {smaller}."
        )
