"""The keys that decide a draft's model and its training."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from hs_assets.recipe.section import AnyCase, DraftLength, Section, Text

BLOCK_TYPES = ("dflash", "dspark")
ONLY_FOR = {
    "norms": ("eagle3",),
    "prompt_weight": ("eagle3",),
    "state_weight": ("eagle3",),
    "depth": BLOCK_TYPES,
    "anchor_share": BLOCK_TYPES,
    "heads": ("mtp",),
}

Norm = Annotated[Literal["fc_norm", "norm_before_fc", "norm_before_residual", "norm_output"], AnyCase]
Norms = Annotated[list[Norm], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
DEFAULT_NORMS: list[Norm] = ["fc_norm", "norm_output"]  # SGLang must have each of them


class DraftSettings(Section):
    type: Annotated[Literal["eagle3", "dflash", "dspark", "mtp"], AnyCase] = "eagle3"
    """The method: `eagle3`, `dflash`, `dspark` or `mtp`."""
    start: Text | None = None
    """A draft to train on from: a version such as `v0003`, a folder, a URL or a hub id. It keeps its shape."""
    epochs: PositiveInt = 3
    """Passes over the training split."""
    steps: DraftLength = 3
    """Tokens drafted at a time in training and in the evaluation, 16 at most. Default: 3, or 7 for `dflash` and
    `dspark`."""
    vocab_size: PositiveInt | None = None
    """Tokens that the draft can propose. Default: up to 32,000 for `eagle3`, and else all."""
    norms: Norms | None = DEFAULT_NORMS
    """For `eagle3`, any of `fc_norm`, `norm_before_fc`, `norm_output` and `norm_before_residual`. SGLang cannot serve
    the last."""
    prompt_weight: float | None = Field(default=None, ge=0, le=1)
    """For `eagle3`: also learn to draft the prompts, at this weight. It suits a small corpus, and costs time."""
    state_weight: float | None = Field(default=None, ge=0, le=100)
    """For `eagle3`: also [learn the target's states](methods.md#eagle3), at this weight, such as 16. It suits a small
    corpus, and costs time. A refresh, or training from `draft.start`, goes without it."""
    depth: int | None = Field(default=None, ge=1, le=16)
    """The layers of a `dflash` or `dspark` draft. Default: 5."""
    anchor_share: float | None = Field(default=None, gt=0, le=1)
    """For `dflash` and `dspark`, the share of answer tokens that start a block in each epoch. Default: 0.25."""
    heads: DraftLength | None = None
    """For `mtp`: step `k` uses head `k`, and one head is shared by all. Default: as many as the target has, or 1."""
    loss: Annotated[Literal["kl", "lk", "dpace", "l1"], AnyCase] | None = None
    """`kl`, `lk`, `dpace` or `l1`. Default: [the method's](methods.md)."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    """Of the target's distribution that the draft learns. 0 is its first choice alone. Default: the loss's."""
    optimizer: Annotated[Literal["adamw", "muon"], AnyCase] = "muon"
    """`muon` or `adamw`."""
    batch_tokens: PositiveInt | None = None
    """Tokens in an optimizer step, on all ranks together. Default: [by the corpus's size](scale.md#several-gpus)."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. Default: [by the optimizer and the width](training.md#the-optimizer)."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """For the first weights and the order of samples."""
    float8: bool = False
    """Train with float8 products, on an Ada, Hopper or later GPU: [faster](performance.md#float8). It covers the MLP
    and the head of `eagle3`, the MLPs of `dflash` and `dspark`, and the head of `mtp`."""
    checkpoint_seconds: float | None = Field(default=None, ge=0)
    """Time between checkpoints. Default: 30, or more if saving is slow."""

    @model_validator(mode="before")
    @classmethod
    def _by_type(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        kind = str(keys.get("type", "eagle3")).strip().lower()
        for key, kinds in ONLY_FOR.items():
            if keys.get(key) is not None and kind not in kinds:
                raise ValueError(f"write '{key}' only with the type {' or '.join(kinds)}")
        if kind != "eagle3" or keys.get("start"):  # the default norms are those of a new EAGLE3 draft
            keys = {"norms": None, **keys}
        return {"steps": 7, **keys} if kind in BLOCK_TYPES else keys


def _without_blank_norms(keys: Any) -> Any:
    """Return a recipe's keys without a blank `norms`, which there means the default. In a store it means 0.1's."""
    if isinstance(keys, dict) and keys.get("norms") is None:
        return {key: value for key, value in keys.items() if key != "norms"}
    return keys


WrittenDraftSettings = Annotated[DraftSettings, BeforeValidator(_without_blank_norms)]
