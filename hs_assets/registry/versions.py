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


class Adaptation(BaseModel):
    """Marks a refresh that follows new weights of the target. It trains on all the rows of its chunks."""

    goal: float | None  # the acceptance length that the draft had with the earlier weights


class DraftSpec(BaseModel):
    """Everything that decides a draft's weights."""

    tokens: TokenSpec
    states: StateSpec
    chunks: list[PinnedChunk]
    settings: DraftSettings
    validation_share: float
    start: str | None = None  # the store path of what `draft.start` named
    refresh: Refresh | None = None
    adaptation: Adaptation | None = None
    left_out: list[PinnedChunk] = []  # the chunks that an adaptation did not need. No stage computes them
    stored_layers: list[int] | None = None  # not hashed. Those of the stored states, where they hold more than it needs
    samples: int = 1  # the rows that each conversation became. Not hashed, since the chunks' digests cover it
    # Not hashed. Release 0.1 did not store this key. A version that it planned keeps that release's vocabulary and
    # attention sizes, because its checkpoints resume only with those.
    is_from_0_1: bool = True
    recipe_file: str = ""  # not hashed. Only versions from before names had owners have it: see identity/unowned.py

    @property
    def config_hash(self) -> str:
        """The hash of all that the recipe asks for, except the rows. A refresh needs a parent with the same."""
        return fingerprint(self.states.fingerprint, *self._training_settings)

    @property
    def training_hash(self) -> str:
        """The hash of what the recipe asks of the draft itself. An adaptation needs a parent with the same."""
        return fingerprint(self.states.layers, *self._training_settings)

    @property
    def _training_settings(self) -> tuple[object, ...]:
        # A key that is added later must default to None, or an upgrade would retrain every draft.
        settings = self.settings.model_dump(exclude={"checkpoint_seconds", "start"}, exclude_none=True)
        return settings, self.validation_share, self.start

    @property
    def request_hash(self) -> str:
        """The hash of all that the recipe asks for, whether a refresh or a training from scratch provides it."""
        chunks = self.leaving_out(()).chunks if self.left_out else self.chunks
        return fingerprint(self.config_hash, [(chunk.digest, chunk.absent, chunk.weight) for chunk in chunks])

    @property
    def fingerprint(self) -> str:
        whole = fingerprint(self.request_hash, self.refresh.model_dump() if self.refresh else None)
        if self.adaptation or self.left_out:
            return fingerprint(whole, bool(self.adaptation), sorted(self.left_out_digests))
        return whole

    @property
    def left_out_digests(self) -> set[str]:
        return {chunk.digest for chunk in self.left_out}

    @property
    def used_share(self) -> float:
        """The share of the recipe's rows that are in its chunks, and not left out."""
        rows = sum(chunk.rows for chunk in self.chunks)
        return rows / (rows + sum(chunk.rows for chunk in self.left_out)) if self.left_out else 1.0

    @property
    def stored_states(self) -> StateSpec:
        """The spec under which its states are stored. It may have more layers than `states`."""
        return self.states.model_copy(update={"layers": self.stored_layers}) if self.stored_layers else self.states

    def leaving_out(self, digests: Container[str]) -> "DraftSpec":
        """Return the spec with exactly these of the recipe's chunks left out."""
        every = sorted([*self.chunks, *self.left_out], key=lambda chunk: (chunk.digest, chunk.absent, chunk.weight))
        used = [chunk for chunk in every if chunk.digest not in digests]
        left_out = [chunk for chunk in every if chunk.digest in digests]
        return self.model_copy(update={"chunks": used, "left_out": left_out})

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


def newest_version(store: Store, recipe: str) -> Version | None:
    """Return the last version under a recipe's name, without reading the others."""
    folder = paths.version.folder(recipe)
    files = [name for name in store.names(folder) if name.endswith(".json")]
    return store.read(f"{folder}/{max(files, key=natural_order)}", Version) if files else None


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
