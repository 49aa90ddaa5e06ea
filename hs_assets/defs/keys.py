"""Names in Dagster. They follow from the recipe's text alone, so recipes that agree share them."""

import re
from collections import defaultdict
from pathlib import PurePosixPath

import dagster as dg

from hs_assets.conversations.source import Source
from hs_assets.pipeline.defaults import config_hash
from hs_assets.recipe import Recipe
from hs_assets.store.fingerprints import fingerprint
from hs_assets.utils.secrets import without_secrets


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
    return dg.AssetKey([dataset_name(source), f"{model}_{config_hash(recipe, stage)[:8]}{recipe.variant}", stage])


def with_variants(recipes: list[Recipe]) -> list[Recipe]:
    """Return the recipes, with a suffix on the keys of those that would share an asset and want different bytes in it.

    Keys must not change, so what they leave out is added only where two recipes differ in it.
    """
    suffixes = defaultdict(set)
    for recipe in recipes:
        suffixes[config_hash(recipe, "tokens")].add(_suffix(recipe))
    contested = {key for key, found in suffixes.items() if len(found) > 1}
    return [
        recipe.model_copy(update={"variant": _suffix(recipe)}) if config_hash(recipe, "tokens") in contested else recipe
        for recipe in recipes
    ]


def _suffix(recipe: Recipe) -> str:
    # A length that is written counts as it stands, where the default is cut to the target's positions.
    length = recipe.tokens.model_dump(exclude_unset=True)
    changes = without_secrets(recipe.answer_model_changes)
    return f"_{fingerprint(length, changes)[:4]}" if length or changes else ""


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
