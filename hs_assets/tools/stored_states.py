"""Hands a recipe's stored hidden states to other programs, for `hs-assets export` and `api.Samples`."""

from contextlib import suppress
from pathlib import Path

from hs_assets.conversations.ingest import current_snapshot
from hs_assets.conversations.source import Source
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress


def require_states(pipeline: Pipeline) -> None:
    """Raise a UserError unless the store holds the states of all the recipe's chunks."""
    recipe = pipeline.recipe
    if not recipe.states.keep:
        raise UserError(f"{recipe.file} stores no states. Remove `keep: false`, and run it with --until states.")
    for source in pipeline.sources:
        chunks = pipeline.chunks(source)
        if not chunks or not all(pipeline.artifact("states", chunk.digest).committed() for chunk in chunks):
            raise UserError(
                f"The states are not all in {pipeline.store.url('')} yet. "
                f"First run: hs-assets run {recipe.file} --until states"
            )


def export_states(pipeline: Pipeline, format: str, out: Path, progress: Progress) -> int:
    """Write the recipe's states to `out` in another trainer's format, and return the number of samples."""
    require_states(pipeline)
    pipeline.read_prompts()
    chunks = [chunk for source in pipeline.sources for chunk in pipeline.pinned_chunks(source)]
    for source in pipeline.sources:
        if _has_changed(source, pipeline.store):
            raise UserError(
                f"Dataset '{source.label}' has changed. First run: hs-assets run {pipeline.recipe.file} --until states"
            )
    from hs_assets.states.export import export  # it loads torch

    layers = pipeline.inputs().states.layers  # the stored states may hold more
    return export(format, pipeline.store, pipeline.states, pipeline.target, chunks, out, progress, layers)


def _has_changed(source: Source, store: Store) -> bool:
    with suppress(UserError):  # states can be exported on a machine that cannot reach their source
        return not current_snapshot(source, store)
    return False
