"""Names in Dagster. They follow from a recipe's text alone, so recipes that agree share them."""

import re
from collections import defaultdict
from pathlib import PurePosixPath

import dagster as dg

from hs_assets.conversations.source import Source
from hs_assets.pipeline.defaults import config_hash, written_codec
from hs_assets.recipe import Recipe
from hs_assets.stages.table import CHUNKED
from hs_assets.store.fingerprints import fingerprint
from hs_assets.utils.secrets import without_secrets

# The two steps that are not stages. Each adds the partitions of the stages after it.
SOURCE = "source"
VERSION = "version"
MONITOR = "monitor"  # no stage either: it reads production, and stores no artifact

BROKEN_RECIPES = "broken_recipes"  # the group, and the first part of the keys in it


def dataset_name(source: Source) -> str:
    """Return a name made from the file, not the label: recipes may label one source differently, or two alike."""
    return f"{slug(PurePosixPath(source.settings.path).stem)}_{source.id[:8]}"


def recipe_name(recipe: Recipe) -> str:
    """Return the recipe's name as Dagster allows it."""
    return _unique_slug(recipe.name)


def asset_key(stage: str, recipe: Recipe, source: Source | None = None) -> dg.AssetKey:
    """Return the key of a stage's asset, or of `source` or `version`. A dataset's assets need its source."""
    if source is None:
        return dg.AssetKey([recipe_name(recipe), stage])
    if stage == SOURCE:
        limit = [f"first_{source.settings.limit}"] if source.settings.limit else []
        return dg.AssetKey([dataset_name(source), *limit, stage])
    chunked = next(candidate for candidate in CHUNKED if candidate.name == stage)
    if not chunked.needs_target:
        return dg.AssetKey([dataset_name(source), stage])
    model = slug(PurePosixPath(recipe.target.model).name)
    return dg.AssetKey([dataset_name(source), f"{model}_{chunked.config_hash(recipe)[:8]}{recipe.variant}", stage])


def broken_recipe_key(file_name: str) -> dg.AssetKey:
    """Return the key of the asset that stands for a recipe which cannot be loaded."""
    is_allowed = re.fullmatch(r"[A-Za-z0-9_.-]+", file_name)
    return dg.AssetKey([BROKEN_RECIPES, file_name if is_allowed else _unique_slug(file_name)])


def with_variants(recipes: list[Recipe]) -> list[Recipe]:
    """Return the recipes, with a suffix on the keys of those that would share an asset and want different bytes in it.

    Keys must not change, so what they leave out is added only where two recipes differ in it.
    """
    suffixes = defaultdict(set)
    for recipe in recipes:
        suffixes[config_hash(recipe, "tokens")].add(_suffix(recipe))
    without_codec = {config_hash(recipe, "states") for recipe in recipes if not written_codec(recipe)}

    def variant(recipe: Recipe) -> str:
        of_tokens = _suffix(recipe) if len(suffixes[config_hash(recipe, "tokens")]) > 1 else ""
        codec = written_codec(recipe)
        return f"{of_tokens}_{codec}" if codec and config_hash(recipe, "states") in without_codec else of_tokens

    return [recipe.model_copy(update={"variant": variant(recipe)}) for recipe in recipes]


def _suffix(recipe: Recipe) -> str:
    # A length that is written counts as it stands, whereas the default is cut to the target's positions.
    length = recipe.tokens.model_dump(exclude_unset=True)
    changes = without_secrets(recipe.answer_model_changes)
    return f"_{fingerprint(length, changes)[:4]}" if length or changes else ""


def chunk_partitions(source: Source) -> str:
    """Return the name of the dynamic partitions that hold a dataset's chunks."""
    return f"chunks_{dataset_name(source)}"


def version_partitions(recipe: Recipe) -> str:
    """Return the name of the dynamic partitions that hold a recipe's versions."""
    return f"versions_{recipe_name(recipe)}"


def job_name(asset: dg.AssetKey) -> str:
    """Return the name of the job that materializes only this asset."""
    *prefix, step = asset.path
    return f"prepare_{prefix[0]}" if step == VERSION else "__".join([step, *prefix, "job"])


def pin_job_name(recipe: Recipe) -> str:
    """Return the name of the job that pins a recipe's target."""
    return f"pin_{recipe_name(recipe)}"


def slug(text: str) -> str:
    """Return the text with only the characters that Dagster allows in a name."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text)[:48].strip("_") or "data"


def _unique_slug(text: str) -> str:
    """Return a slug that tells `llama-3.1` from `llama_3_1`."""
    return text if slug(text) == text else f"{slug(text)}_{fingerprint(text)[:6]}"
