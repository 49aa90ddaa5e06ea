"""Names in Dagster. They follow from the recipe's text alone, so recipes that agree share them."""

import re
from pathlib import PurePosixPath

import dagster as dg

from hs_assets.conversations.source import Source
from hs_assets.pipeline import written_id
from hs_assets.recipe import Recipe
from hs_assets.store.fingerprints import fingerprint


def dataset_name(source: Source) -> str:
    """After the file, not the label: recipes may label one source differently, or two alike."""
    return f"{_slug(PurePosixPath(source.settings.path).stem)}_{source.id[:8]}"


def recipe_name(recipe: Recipe) -> str:
    """`llama-3.1` and `llama_3_1` must not meet in Dagster, which allows only the second."""
    slug = _slug(recipe.name)
    return slug if slug == recipe.name else f"{slug}_{fingerprint(recipe.name)[:6]}"


def asset_key(stage: str, recipe: Recipe, source: Source | None = None) -> dg.AssetKey:
    if source is None:
        return dg.AssetKey([recipe_name(recipe), stage])
    if stage == "source" and source.settings.limit:
        return dg.AssetKey([dataset_name(source), f"first_{source.settings.limit}", stage])
    if stage in ("source", "conversations"):
        return dg.AssetKey([dataset_name(source), stage])
    model = _slug(PurePosixPath(recipe.target.model).name)
    return dg.AssetKey([dataset_name(source), f"{model}_{written_id(recipe, stage)[:8]}", stage])


def chunk_partitions(source: Source) -> str:
    return f"chunks_{dataset_name(source)}"


def version_partitions(recipe: Recipe) -> str:
    return f"versions_{recipe_name(recipe)}"


def job_name(asset: dg.AssetKey) -> str:
    return "__".join([asset.path[-1], *asset.path[:-1], "job"])


def prepare_job_name(recipe: Recipe) -> str:
    return f"prepare_{recipe_name(recipe)}"


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text)[:48].strip("_") or "data"
