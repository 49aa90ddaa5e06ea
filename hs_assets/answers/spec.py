"""What a chunk of answers is made from. Importing this loads no torch."""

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


def answers_artifact(store: Store, spec: AnswerSpec, digest: str) -> Artifact:
    return Artifact(store, f"answers/{spec.fingerprint}/{digest}")
