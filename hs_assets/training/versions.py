"""A draft version pins what a draft is made from. Importing this loads no torch."""

import os

from pydantic import BaseModel, ConfigDict

from hs_assets.conversations.ingest import Chunk
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.spec import StateSpec
from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Record, Store, home
from hs_assets.tokens.samples import TokenSpec


class PinnedChunk(Chunk):
    """`absent` also holds the rows that repeat an evaluation prompt."""

    model_config = ConfigDict(from_attributes=True)

    weight: float = 1.0  # of its dataset


class Inputs(BaseModel):
    tokens: TokenSpec
    states: StateSpec
    chunks: list[PinnedChunk]
    settings: DraftSettings
    validation_share: float
    recipe_file: str = ""  # relative to the home. It tells recipes of one name apart, and is no input.

    @property
    def fingerprint(self) -> str:
        # A key that is added later must default to None, or an upgrade would retrain every draft.
        settings = self.settings.model_dump(exclude={"checkpoint_seconds"}, exclude_none=True)
        rows = [(chunk.digest, chunk.absent, chunk.weight) for chunk in self.chunks]
        return fingerprint(self.states.fingerprint, rows, settings, self.validation_share)

    def draft(self, store: Store) -> Artifact:
        return Artifact(store, f"drafts/{self.fingerprint}")

    def evaluation(self, store: Store) -> Artifact:
        return Artifact(store, f"evaluations/{self.fingerprint}")


class Version(Record):
    name: str
    parent: str | None  # the version before it
    inputs: Inputs


def list_versions(store: Store, recipe: str) -> list[Version]:
    """Oldest first."""
    names = sorted((name for name in store.names(f"versions/{recipe}") if name.endswith(".json")), key=_natural)
    return [version for name in names if (version := store.read(f"versions/{recipe}/{name}", Version))]


def own_versions(versions: list[Version], recipe_file: str) -> list[Version]:
    """Without those of a namesake in another folder. A recipe that is no longer where it was has only moved."""
    files = {version.inputs.recipe_file for version in versions} - {recipe_file}
    namesakes = {file for file in files if os.path.isfile(os.path.normpath(home() / file))}
    return [version for version in versions if version.inputs.recipe_file not in namesakes]


def version_for(store: Store, recipe: str, inputs: Inputs) -> Version:
    """The newest version if it has these inputs, or else a new one."""
    versions = list_versions(store, recipe)
    own = own_versions(versions, inputs.recipe_file)
    if own and own[-1].inputs.fingerprint == inputs.fingerprint:
        return own[-1]
    name, parent = f"v{int(versions[-1].name[1:]) + 1 if versions else 1:04d}", own[-1].name if own else None
    store.publish(f"versions/{recipe}/{name}.json", Version(name=name, parent=parent, inputs=inputs))
    return version_for(store, recipe, inputs)  # another planner may have taken the name


def _natural(name: str) -> tuple[int, str]:
    return len(name), name
