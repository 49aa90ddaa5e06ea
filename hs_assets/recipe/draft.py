"""The `draft` section of a recipe: the draft's model and how it is trained."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from hs_assets.recipe.methods import DEFAULT_METHOD, DEFAULT_STEPS, METHODS, MethodInfo, method_name
from hs_assets.recipe.section import AnyCase, DraftLength, Section, Text, one_of

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = one_of(*METHODS)

Norm = Annotated[Literal["fc_norm", "norm_before_fc", "norm_before_residual", "norm_output", "qk_norm"], AnyCase]
Norms = Annotated[list[Norm], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
DEFAULT_NORMS: list[Norm] = ["fc_norm", "norm_output"]  # SGLang must support each of these
MIN_WINDOW = 32  # longer than any block, so that a block's tokens all see each other


class DraftSettings(Section):
    type: MethodName = DEFAULT_METHOD
    """The draft method: `eagle3`, `dflash`, `dspark`, `dflash2`, `dspine` or `mtp`."""
    start: Text | None = None
    """A draft to warm-start from: a version such as `v0003`, a folder, a URL or a hub id. Its architecture is kept."""
    epochs: PositiveInt = 3
    """The number of passes over the training split."""
    steps: DraftLength = DEFAULT_STEPS
    """The number of speculative tokens in training and in the evaluation, at most 16. Default: 3, or 7 for the
    block methods."""
    vocab_size: PositiveInt | None = None
    """The size of the draft's vocabulary. Default: up to 32,000 for `eagle3`, and the target's for other methods."""
    norms: Norms | None = DEFAULT_NORMS
    """For `eagle3`: any of `fc_norm`, `norm_before_fc`, `norm_output`, `norm_before_residual` and `qk_norm`. SGLang
    cannot serve the last two."""
    prompt_weight: float | None = Field(default=None, ge=0, le=1)
    """For `eagle3`: also train on the prompts' tokens, with this weight. It helps on a small dataset, and is slower."""
    state_weight: float | None = Field(default=None, ge=0, le=100)
    """For `eagle3`: the weight, such as 16, of an extra loss for [predicting the target's states](methods.md#eagle3).
    It helps on a small dataset, and is slower. A refresh or a warm start from `draft.start` does not use it."""
    depth: int | None = Field(default=None, ge=1, le=16)
    """For the block methods: the number of layers. Default: 5."""
    anchor_share: float | None = Field(default=None, gt=0, le=1)
    """For the block methods: the share of answer tokens that start a block in each epoch. Default: 0.25, or
    [more for a small corpus](methods.md#dflash-and-dspark)."""
    sliding_window: int | None = Field(default=None, ge=0, lt=2**31)
    """For every method but `mtp`: the number of recent tokens that the draft attends to, or 0 for all. A window helps
    in [contexts longer than the training samples](methods.md#long-contexts). Default: 0, or that of `draft.start`."""
    heads: DraftLength | None = None
    """For `mtp`: the number of heads. Step `k` uses head `k`, or all steps share a single head. Default: as many as the
    target ships, or 1."""
    loss: Annotated[Literal["kl", "lk", "dpace", "l1"], AnyCase] | None = None
    """The loss: `kl`, `lk`, `dpace` or `l1`. Default: [set by the method](methods.md)."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    """The temperature of the target's distribution that the draft learns. 0 is greedy. Default: [set by the loss and
    the method](methods.md#losses)."""
    optimizer: Annotated[Literal["adamw", "muon"], AnyCase] = "muon"
    """The optimizer: `muon` or `adamw`."""
    batch_tokens: PositiveInt | None = None
    """The global batch size in tokens. Default: [set by the amount of data](training.md#several-gpus)."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate. Default: [set by the optimizer and the hidden size](training.md#the-optimizer)."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """The seed for the initial weights and the order of samples."""
    float8: bool | None = None
    """Whether the LM head and the MLPs (for `mtp`, only the head) multiply in float8 during training, which is
    [faster](performance.md#training). It needs an Ada, Hopper or later GPU. Default: `true` on such a GPU, for a hidden
    size of 2,048 or more."""
    checkpoint_seconds: float | None = Field(default=None, ge=0)
    """The time between checkpoints. Default: 30, or more if saving is slow."""

    @property
    def method(self) -> MethodInfo:
        """The entry for `type` in the table of methods."""
        return METHODS[self.type]

    @field_validator("sliding_window")
    @classmethod
    def _refuse_short_window(cls, window: int | None) -> int | None:
        if window and window < MIN_WINDOW:
            raise ValueError(f"write at least {MIN_WINDOW}, or 0 for no window")
        return window

    @model_validator(mode="before")
    @classmethod
    def _apply_method(cls, keys: Any) -> Any:
        """Refuse the keys of other methods, and fill in the defaults that depend on the method."""
        name = method_name(keys)
        if not isinstance(keys, dict) or name not in METHODS:
            return keys
        _refuse_keys_of_other_methods(keys, name)
        method = METHODS[name]
        if method.needs_full_vocabulary and keys.get("vocab_size"):
            raise ValueError(f"leave 'vocab_size' out, since servers run {name} only with the full vocabulary")
        defaults: dict[str, Any] = {}
        if "norms" not in method.keys or keys.get("start"):  # the default norms apply only to a new draft
            defaults["norms"] = None
        if method.default_steps != DEFAULT_STEPS:
            defaults["steps"] = method.default_steps
        return defaults | keys


def _refuse_keys_of_other_methods(keys: dict[str, Any], name: str) -> None:
    for key, value in keys.items():
        accepted_by = [other for other, method in METHODS.items() if key in method.keys]
        if value is not None and accepted_by and name not in accepted_by:
            *others, last = accepted_by
            types = f"{', '.join(others)} or {last}" if others else last
            raise ValueError(f"write '{key}' only with the type {types}")


def _without_blank_norms(keys: Any) -> Any:
    """Return the keys without a blank `norms`. In a recipe that means today's default, but in a store release 0.1's."""
    if isinstance(keys, dict) and keys.get("norms") is None:
        return {key: value for key, value in keys.items() if key != "norms"}
    return keys


WrittenDraftSettings = Annotated[DraftSettings, BeforeValidator(_without_blank_norms)]
