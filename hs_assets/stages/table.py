"""An object for each stage in the table of recipe/stages.py. Whatever treats the stages alike loops over them."""

from collections.abc import Container
from pkgutil import resolve_name

from hs_assets.recipe import Recipe
from hs_assets.recipe.stages import STAGE_TABLE
from hs_assets.stages.base import ChunkedStage, Stage, VersionedStage
from hs_assets.utils.errors import UserError, suggestion

STAGES: tuple[Stage, ...] = tuple(resolve_name(info.stage_class)() for info in STAGE_TABLE.values())
CHUNKED = tuple(stage for stage in STAGES if isinstance(stage, ChunkedStage))
VERSIONED = tuple(stage for stage in STAGES if isinstance(stage, VersionedStage))

STAGE_NAMES = tuple(stage.name for stage in STAGES)
CHUNKED_NAMES = tuple(stage.name for stage in CHUNKED)
VERSIONED_NAMES = tuple(stage.name for stage in VERSIONED)


def stage_named(name: str) -> Stage:
    """Return the stage of this name, or raise `UserError` with the choices."""
    if name not in STAGE_NAMES:
        raise UserError(f"There is no stage '{name}'. {suggestion(name, STAGE_NAMES)}")
    return STAGES[STAGE_NAMES.index(name)]


def stages_until(name: str | None) -> tuple[str, ...]:
    """Return the names of the stages up to and including this one, or of all stages for None."""
    if name is None:
        return STAGE_NAMES
    return STAGE_NAMES[: STAGES.index(stage_named(name)) + 1]


def enabled_stages(recipe: Recipe, names: Container[str] = STAGE_NAMES) -> list[Stage]:
    """Return those of the named stages that the recipe has."""
    return [stage for stage in STAGES if stage.name in names and stage.enabled(recipe)]


def chunked_stages(recipe: Recipe, names: Container[str] = STAGE_NAMES) -> list[ChunkedStage]:
    """Return those of the named stages that are chunked and that the recipe has."""
    return [stage for stage in CHUNKED if stage.name in names and stage.enabled(recipe)]


def versioned_stages(recipe: Recipe, names: Container[str] = STAGE_NAMES) -> list[VersionedStage]:
    """Return those of the named stages that are versioned and that the recipe has."""
    return [stage for stage in VERSIONED if stage.name in names and stage.enabled(recipe)]
