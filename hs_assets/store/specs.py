"""What a chunk of answers, of tokens and of states is made from. A spec's fingerprint names its folder in the store.

Every field is hashed, so a new or renamed one would recompute what users have stored.
"""

from datetime import date
from typing import Any

from pydantic import BaseModel

from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Store


class AnswerSpec(BaseModel):
    """Everything that decides how answers are sampled. Engines and precisions sample alike, so they are not here."""

    format: int = 1
    prompts: str  # the fingerprint of the tokenizer, the template with its options, and the length
    weights: str
    model: str | None  # a server's name for the target, where the recipe gives one
    temperature: float
    top_p: float
    seed: int
    max_tokens: int | None
    model_changes: dict[str, Any] | None = None  # engine arguments, such as `quantization`: see `pin_model_changes`

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.model_dump(exclude={"model_changes"} if self.model_changes is None else None))


class TokenSpec(BaseModel):
    """Everything that decides a conversation's tokens."""

    format: int = 2
    tokenizer: str
    chat_template: str | None  # the text, where the recipe replaces the target's
    template_options: dict[str, Any]
    today: date
    max_length: int
    answers: str | None = None  # their fingerprint, where the target wrote them

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.model_dump(mode="json"))

    @property
    def tokenization(self) -> str:
        """The fingerprint of the tokenizer and the template. An answer's ids are right only under the same one."""
        return fingerprint(self.tokenizer, self.chat_template, self.template_options)


class StateSpec(BaseModel):
    """Everything that decides a sample's stored hidden states. Engines agree on them, so the engine is not here."""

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
        """The shape of one token's states: the chosen layers, then the final hidden state, after the final norm."""
        return len(self.layers) + 1, self.hidden_size


def tokens_artifact(store: Store, spec: TokenSpec, digest: str) -> Artifact:
    """Return the address of a chunk's tokens."""
    return Artifact(store, paths.chunk("tokens", spec.fingerprint, digest))


def states_artifact(store: Store, spec: StateSpec, digest: str) -> Artifact:
    """Return the address of a chunk's hidden states."""
    return Artifact(store, paths.chunk("states", spec.fingerprint, digest))
