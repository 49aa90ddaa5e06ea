"""The keys that decide a draft's model and its training."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from hs_assets.recipe.section import AnyCase, DraftLength, Section


class DraftSettings(Section):
    type: Annotated[Literal["eagle3"], AnyCase] = "eagle3"
    """The method."""
    epochs: PositiveInt = 3
    """Passes over the training split."""
    steps: DraftLength = 3
    """Tokens drafted at a time in training and in the evaluation, 16 at most."""
    vocab_size: PositiveInt | None = None
    """Tokens that the draft can propose. Default: up to 32,000."""
    batch_tokens: PositiveInt | None = None
    """Tokens in an optimizer step. Default: up to 8192."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. Default: 1.2 / hidden size, up to 0.003."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """For the first weights and the order of samples."""
    float8: bool = False
    """Train the MLP and the head with float8 products, on an Ada, Hopper or later GPU:
    [faster](performance.md#float8)."""
    checkpoint_seconds: float | None = Field(default=None, ge=0)
    """Time between checkpoints. Default: 30, or more if saving is slow."""
