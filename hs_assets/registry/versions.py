"""A version pins everything that one draft is made from."""

from collections.abc import Container

from pydantic import BaseModel, ConfigDict

from hs_assets.conversations.catalog import Chunk
from hs_assets.recipe.draft import DraftSettings
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.specs import StateSpec, TokenSpec
from hs_assets.store.store import Record, Store


class PinnedChunk(Chunk):
    """A chunk as a version trains on it. `absent` also holds the rows that repeat an evaluation prompt."""

    model_config = ConfigDict(from_attributes=True)

    weight: float = 1.0  # of its dataset
    dataset: str = ""  # a label for reports


class Refresh(BaseModel):
    """How a version continues the training of an earlier one."""

    parent: str  # the store path of the draft that training starts from
    replay: float
    new_rows: int  # with none, the parent's draft is this version's too


class DraftSpec(BaseModel):
    """Everything that decides a draft's weights."""

    tokens: TokenSpec
    states: StateSpec
    chunks: list[PinnedChunk]
    settings: DraftSettings
    validation_share: float
    start: str | None = None  # the store path of what `draft.start` named
    refresh: Refresh | None = None
    recipe_file: str = ""  # not hashed. Only versions from before names had owners have it: see identity/unowned.py

    @property
    def config_hash(self) -> str:
        """The hash of all that the recipe asks for, except the rows. A refresh needs a parent with the same."""
        # A key that is added later must default to None, or an upgrade would retrain every draft.
        settings = self.settings.model_dump(exclude={"checkpoint_seconds", "start"}, exclude_none=True)
        return fingerprint(self.states.fingerprint, settings, self.validation_share, self.start)

    @property
    def request_hash(self) -> str:
        """The hash of all that the recipe asks for, whether a refresh or a training from scratch provides it."""
        return fingerprint(self.config_hash, [(chunk.digest, chunk.absent, chunk.weight) for chunk in self.chunks])

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.request_hash, self.refresh.model_dump() if self.refresh else None)

    def origin(self, store: Store) -> Artifact | None:
        """Return the draft that training warm-starts from, or None if it starts from scratch."""
        path = self.refresh.parent if self.refresh else self.start
        return Artifact(store, path) if path else None

    def draft(self, store: Store) -> Artifact:
        """Return the address of the draft. A refresh with no new rows shares its parent's."""
        if self.refresh and not self.refresh.new_rows:
            return Artifact(store, self.refresh.parent)
        return Artifact(store, paths.draft(self.fingerprint))

    def evaluation(self, store: Store) -> Artifact:
        """Return the address of the draft's evaluation without vLLM, under default settings."""
        return Artifact(store, paths.evaluation(self.fingerprint))


class Version(Record):
    """A numbered draft of a recipe, such as v0003."""

    name: str
    parent: str | None  # the version that it refreshes
    inputs: DraftSpec


def list_versions(store: Store, recipe: str) -> list[Version]:
    """Return all versions under a recipe's name, oldest first."""
    folder = paths.version.folder(recipe)
    files = sorted((name for name in store.names(folder) if name.endswith(".json")), key=natural_order)
    versions = store.each(lambda file: store.read(f"{folder}/{file}", Version), files)
    return [version for version in versions if version]


def get_or_create_version(
    store: Store, recipe: str, inputs: DraftSpec, parent: str | None = None, set_apart: Container[str] = ()
) -> Version:
    """Return the newest version if it has these inputs, or else a new one. Those `set_apart` only use up numbers."""
    versions = list_versions(store, recipe)
    counted = [version for version in versions if version.name not in set_apart]
    if counted and counted[-1].inputs.fingerprint == inputs.fingerprint:
        return counted[-1]
    number = int(versions[-1].name[1:]) + 1 if versions else 1
    name = f"v{number:04d}"
    store.publish(paths.version(recipe, name), Version(name=name, parent=parent, inputs=inputs))
    return get_or_create_version(store, recipe, inputs, parent, set_apart)  # another planner may have taken the name


def checkpoint_steps(store: Store, draft: str) -> list[int]:
    """Return the steps at which the draft with this fingerprint has a checkpoint, the latest first."""
    names = store.names(paths.checkpoint.folder(draft))
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def is_named(version: str, written: str) -> bool:
    """Return whether `written` names the version. `v3` and `3` both name v0003."""
    return version.lstrip("v0") == written.lstrip("v0")


def natural_order(name: str) -> tuple[int, str]:
    """Return a key that sorts zero-padded names by their number, even after it has outgrown the padding."""
    return len(name), name
