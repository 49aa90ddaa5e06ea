"""What a chunk of states is made from. Importing this loads no torch."""

from typing import Any

from pydantic import BaseModel

from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Store


class StateSpec(BaseModel):
    """Everything that decides a sample's stored states. The engine is not here: engines agree."""

    format: int = 1
    tokens: str  # their fingerprint
    weights: str
    model_changes: dict[str, Any] = {}
    dtype: str
    num_layers: int
    hidden_size: int
    layers: list[int]
    codec: str

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.model_dump())

    @property
    def shape(self) -> tuple[int, int]:
        """Of one token's states: the chosen layers, then the last state after the final norm."""
        return len(self.layers) + 1, self.hidden_size


def states_artifact(store: Store, spec: StateSpec, digest: str) -> Artifact:
    return Artifact(store, f"states/{spec.fingerprint}/{digest}")
