from datetime import date
from typing import Any

from pydantic import BaseModel

from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Store


class AnswerSpec(BaseModel):
    """Everything that decides how answers are drawn. Back ends and precisions draw alike, so they are not here."""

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
        """A fingerprint of the tokenizer and the template. An answer's ids are right only under the same one."""
        return fingerprint(self.tokenizer, self.chat_template, self.template_options)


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


def answers_artifact(store: Store, spec: AnswerSpec, digest: str) -> Artifact:
    return Artifact(store, f"answers/{spec.fingerprint}/{digest}")


def tokens_artifact(store: Store, spec: TokenSpec, digest: str) -> Artifact:
    return Artifact(store, f"tokens/{spec.fingerprint}/{digest}")


def states_artifact(store: Store, spec: StateSpec, digest: str) -> Artifact:
    return Artifact(store, f"states/{spec.fingerprint}/{digest}")
