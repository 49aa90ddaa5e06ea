"""A draft version pins what a draft is made from. Importing this loads no torch."""

from collections.abc import Container

from pydantic import BaseModel, ConfigDict

from hs_assets.conversations.catalog import Chunk
from hs_assets.recipe.draft import DraftSettings
from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.specs import StateSpec, TokenSpec
from hs_assets.store.store import Record, Store


class PinnedChunk(Chunk):
    """`absent` also holds the rows that repeat an evaluation prompt."""

    model_config = ConfigDict(from_attributes=True)

    weight: float = 1.0  # of its dataset
    dataset: str = ""  # a label for reports


class Refresh(BaseModel):
    parent: str  # the store path of the draft that training goes on from
    replay: float
    new_rows: int  # with none, the parent's draft is this version's too


class DraftSpec(BaseModel):
    tokens: TokenSpec
    states: StateSpec
    chunks: list[PinnedChunk]
    settings: DraftSettings
    validation_share: float
    start: str | None = None  # the store path of what `draft.start` named
    refresh: Refresh | None = None
    recipe_file: str = ""  # only in versions from before names had owners: see identity/unowned.py. It is no input.

    @property
    def config_hash(self) -> str:
        """All that the recipe asks for but the rows. A refresh needs a parent with the same."""
        # A key that is added later must default to None, or an upgrade would retrain every draft.
        settings = self.settings.model_dump(exclude={"checkpoint_seconds", "start"}, exclude_none=True)
        return fingerprint(self.states.fingerprint, settings, self.validation_share, self.start)

    @property
    def request_hash(self) -> str:
        """All that the recipe asks for, whether it is met by a refresh or from scratch."""
        return fingerprint(self.config_hash, [(chunk.digest, chunk.absent, chunk.weight) for chunk in self.chunks])

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.request_hash, self.refresh and self.refresh.model_dump())

    def origin(self, store: Store) -> Artifact | None:
        """The draft that training starts from, unless that is a new one."""
        path = self.refresh.parent if self.refresh else self.start
        return Artifact(store, path) if path else None

    def draft(self, store: Store) -> Artifact:
        if self.refresh and not self.refresh.new_rows:
            return Artifact(store, self.refresh.parent)
        return Artifact(store, f"drafts/{self.fingerprint}")

    def evaluation(self, store: Store) -> Artifact:
        return Artifact(store, f"evaluations/{self.fingerprint}")


class Version(Record):
    name: str
    parent: str | None  # the version that it refreshes
    inputs: DraftSpec


def list_versions(store: Store, recipe: str) -> list[Version]:
    """Oldest first."""
    names = sorted((name for name in store.names(f"versions/{recipe}") if name.endswith(".json")), key=natural)
    return list(filter(None, store.each(lambda name: store.read(f"versions/{recipe}/{name}", Version), names)))


def get_or_create_version(
    store: Store, recipe: str, inputs: DraftSpec, parent: str | None = None, set_apart: Container[str] = ()
) -> Version:
    """Return the newest version if it has these inputs, or else a new one. Those `set_apart` only use up numbers."""
    versions = list_versions(store, recipe)
    counted = [version for version in versions if version.name not in set_apart]
    if counted and counted[-1].inputs.fingerprint == inputs.fingerprint:
        return counted[-1]
    name = f"v{int(versions[-1].name[1:]) + 1 if versions else 1:04d}"
    store.publish(f"versions/{recipe}/{name}.json", Version(name=name, parent=parent, inputs=inputs))
    return get_or_create_version(store, recipe, inputs, parent, set_apart)  # another planner may have taken the name


def checkpoint_steps(store: Store, draft: str) -> list[int]:
    """After which the draft of this fingerprint has a checkpoint, the latest first."""
    return sorted((int(name) for name in store.names(f"checkpoints/{draft}") if name.isdecimal()), reverse=True)


def natural(name: str) -> tuple[int, str]:
    return len(name), name
