"""Pins what a recipe leaves open at its first run, so that neither an upgrade nor a new day recomputes data."""

from collections.abc import Callable
from datetime import date
from typing import Any, Final, TypeVar

from hs_assets.recipe import Recipe
from hs_assets.recipe.section import Section
from hs_assets.recipe.states import StateSettings
from hs_assets.store import paths
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.specs import AnswerSpec, TokenSpec
from hs_assets.store.store import Record, Store

SAMPLING = {"model", "temperature", "top_p", "seed", "max_tokens"}  # the keys of `answers` that decide its results
UNHASHED_STATES = {"engine", "engine_args", "gpus", "buffer_gib"}
FIRST_CODEC: Final = "int8"  # the default of 0.1.0, which `config_hash` therefore leaves out

S = TypeVar("S", bound=Section)


class Defaults(Record):
    """The default settings on the day of a first run."""

    today: date
    sections: dict[str, dict[str, Any]]

    def fill(self, name: str, section: S) -> S:
        """Return the section with these defaults for the keys that the recipe left out."""
        return type(section)(**self.sections[name] | section.model_dump(exclude_unset=True))


class TemplateDate(Record):
    """The date that a tokenizer's template prints, however a recipe spells the target."""

    today: date


class FirstModel(Record):
    """The engine arguments behind the answers that are stored under a fingerprint without any."""

    model_changes: dict[str, Any]


def config_hash(recipe: Recipe, stage: str) -> str:
    """Return a hash that is equal for recipes whose text agrees on what the stage is made from.

    Only answers, tokens and states are shared between recipes. For any other stage, it is a hash of the recipe's name.
    """
    target = recipe.target.model_dump(exclude_defaults=True, exclude={"trust_remote_code"})
    dtype = target.pop("dtype", None)
    answers = recipe.answers.model_dump(exclude_defaults=True, include=SAMPLING) if recipe.answers.regenerate else None
    tokens = fingerprint(target, recipe.tokens.model_dump(exclude_defaults=True), answers)
    settings = recipe.states.model_dump(exclude_defaults=True, exclude=UNHASHED_STATES | {"codec"})
    if written_codec(recipe) not in (None, FIRST_CODEC):
        settings["codec"] = recipe.states.codec
    states = fingerprint(tokens, dtype, settings, recipe.states.model_changes)
    return {"answers": tokens, "tokens": tokens, "states": states}.get(stage) or fingerprint(recipe.name)


def written_codec(recipe: Recipe) -> str | None:
    """Return `states.codec` if the recipe sets it."""
    return recipe.states.codec if "codec" in recipe.states.model_fields_set else None


def defaults_path(recipe: Recipe, stage: str) -> str:
    """Return the store path of the defaults that are pinned for a stage of the recipe."""
    return paths.defaults(stage, config_hash(recipe, stage))


def pin_defaults(store: Store, recipe: Recipe, stage: str, *sections: str) -> Defaults:
    """Return the defaults of these sections, which are today's unless an earlier run has pinned them."""
    values = {name: type(getattr(recipe, name))().model_dump() for name in sections}
    return store.publish(defaults_path(recipe, stage), Defaults(today=date.today(), sections=values))


def pin_state_defaults(store: Store, recipe: Recipe, is_stored: Callable[[StateSettings], bool]) -> StateSettings:
    """Return the recipe's `states` with its pinned defaults.

    A first run pins today's codec, unless the states are stored only in that of 0.1.0. Then nothing is captured again.
    """
    path = defaults_path(recipe, "states")
    pinned = store.read(path, Defaults)
    if not pinned:
        settings = StateSettings()
        as_first_stored = recipe.states.model_copy(update={"codec": FIRST_CODEC})
        if not written_codec(recipe) and is_stored(as_first_stored) and not is_stored(recipe.states):
            settings = StateSettings(codec=FIRST_CODEC)
        pinned = store.publish(path, Defaults(today=date.today(), sections={"states": settings.model_dump()}))
    return pinned.fill("states", recipe.states)


def pin_date(store: Store, recipe: Recipe, undated: TokenSpec) -> TokenSpec:
    """Return the spec with the date that its template prints.

    That is the date pinned for the recipe's text, or else the one pinned for its tokenizer, or else today.
    """
    path = defaults_path(recipe, "tokens")
    pinned = store.read(path, Defaults)
    tokenizer_path = paths.defaults("date", fingerprint(undated.model_dump(exclude={"today"})))
    shared = store.publish(tokenizer_path, TemplateDate(today=pinned.today if pinned else date.today()))
    if not pinned:
        pinned = store.publish(path, Defaults(today=shared.today, sections={"tokens": token_defaults(store, recipe)}))
    return undated.model_copy(update={"today": pinned.today})


def token_defaults(store: Store, recipe: Recipe) -> dict[str, Any]:
    """Return the defaults of `tokens`. They are pinned with the date, which depends on them."""
    pinned = store.read(defaults_path(recipe, "tokens"), Defaults)
    return pinned.sections["tokens"] if pinned else type(recipe.tokens)().model_dump()


def pin_model_changes(store: Store, spec: AnswerSpec, changes: dict[str, Any]) -> AnswerSpec:
    """Return the spec of the answers that the target writes under these engine arguments.

    The first arguments that a store sees keep the fingerprint without them, since answers may be stored there already.
    """
    first = store.publish(paths.defaults("model", spec.fingerprint), FirstModel(model_changes=changes))
    return spec if first.model_changes == changes else spec.model_copy(update={"model_changes": changes})
