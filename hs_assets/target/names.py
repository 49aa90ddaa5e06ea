"""What the name of a target, or of an adapter's base, stands for: a folder, a URL or a hub id."""

from dataclasses import dataclass, replace
from pathlib import Path

from hs_assets.recipe import Recipe
from hs_assets.store import paths
from hs_assets.store.fingerprints import fingerprint
from hs_assets.target.adapter_config import Adapter
from hs_assets.target.files import is_url, listing_fingerprint
from hs_assets.utils.errors import UserError, has_secret

BASE_HINT = "Set target.base to the model that the adapter was trained on."


@dataclass(frozen=True)
class NamedModel:
    """A model that a recipe names: its target, or the base of an adapter."""

    recipe: Recipe
    key: str  # the recipe's key, for messages
    model: str  # a hub id, an absolute folder or a URL
    revision: str | None
    listing: str  # empty for a hub model
    pin_path: str  # in the store

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.recipe.file}: {self.key} ({self.model}) {problem}")


def locate_target(recipe: Recipe) -> NamedModel:
    """Return the model that `target.model` names. With `target.base`, it has a pin for each base."""
    named = _locate(recipe, "target.model", recipe.target.model, recipe.target.revision)
    if named.listing and named.revision:
        raise UserError(f"{recipe.file}: target.model is a folder, which has no revisions. Remove target.revision.")
    if recipe.target.base:
        return replace(named, pin_path=paths.target_pin(fingerprint(named.pin_path, recipe.target.base)))
    return named


def locate_base(named: NamedModel, adapter: Adapter) -> NamedModel:
    """Return an adapter's base: the one that `target.base` names, or else the one that its config does."""
    recipe = named.recipe
    if written := recipe.target.base:
        is_hub_id = not is_url(written) and not Path(recipe.locate(written)).is_dir()
        name, _, revision = written.partition("@") if is_hub_id else (written, "", "")
        return _locate(recipe, "target.base", name, revision or None)
    if not adapter.base or is_url(adapter.base):  # only the recipe may send our credentials to a server
        raise named.error("is an adapter that names no hub id or folder as its base. Set target.base.")
    try:
        return _locate(recipe, "the adapter's base", adapter.base, adapter.base_revision)
    except UserError as error:
        raise UserError(f"{error} {BASE_HINT}") from None


def _locate(recipe: Recipe, key: str, name: str, revision: str | None) -> NamedModel:
    """Return where a model is, and where its pin belongs."""
    if has_secret(name):  # the name is shown in messages, reports and serving lines
        raise UserError(f"{recipe.file}: {key} holds a password or a signature. Give credentials in the environment.")
    if name.startswith(("hf://", "http://", "https://")):
        raise UserError(f"{recipe.file}: {key} is a web address. Give a hub id such as Qwen/Qwen3-8B, or a bucket.")
    location = recipe.locate(name).rstrip("/")
    if is_url(location) or Path(location).is_dir():
        listing = listing_fingerprint(location)
        return NamedModel(recipe, key, location, revision, listing, paths.target_pin(listing))
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"{recipe.file}: {key} names the folder {location}, which does not exist.")
    return NamedModel(recipe, key, name, revision, "", paths.target_pin(fingerprint(name, revision)))
