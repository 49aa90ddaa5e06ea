"""The table of draft methods. A new method is one module in drafts/ and one entry here.

Importing this loads no torch. The table names each method's code as a string, which is imported only when it is needed.
"""

from dataclasses import dataclass
from typing import Any

DEFAULT_METHOD = "eagle3"
DEFAULT_STEPS = 3


@dataclass(frozen=True)
class MethodInfo:
    """What the recipe and the other packages know about a draft method without importing it."""

    draft_class: str
    """Its subclass of `drafts.base.Draft`, as "module:Class"."""
    default_steps: int = DEFAULT_STEPS
    """The default of `draft.steps`."""
    default_layers: str | list[int] = "eagle"
    """The default of `states.layers`: a preset's name, or [] if it reads only the final hidden state."""
    keys: tuple[str, ...] = ()
    """The keys of `draft` that it accepts, of those that only some methods accept."""
    full_vocabulary: bool = False
    """Whether it drafts from the target's full vocabulary unless the recipe gives `draft.vocab_size`."""
    needs_full_vocabulary: bool = False
    """Whether servers can run it only with the target's full vocabulary."""
    served_as: str | None = None
    """The `method` under which servers run it, if that is not its name."""
    target_may_ship: bool = False
    """Whether a target may ship a draft of this kind, which is then the baseline for the first release."""
    uses_target_classes: bool = False
    """Whether it runs the target's transformers classes. vLLM patches those, so the two cannot share a process."""
    recipe_check: str | None = None
    """A function of the recipe and the target, as "module:function", that raises `UserError` if they do not suit it."""

    @property
    def reads_aux_states(self) -> bool:
        """Whether it needs the hidden states of the target's inner layers, both in training and when it is served."""
        return bool(self.default_layers)


def _block_method(draft_class: str, **differences: Any) -> MethodInfo:
    """Return the entry of a method that drafts a whole block in one pass."""
    keys = ("depth", "anchor_share", "sliding_window")
    return MethodInfo(draft_class, 7, default_layers="dflash", keys=keys, full_vocabulary=True, **differences)


METHODS: dict[str, MethodInfo] = {
    "eagle3": MethodInfo(
        "hs_assets.drafts.eagle3:Eagle3", keys=("norms", "prompt_weight", "state_weight", "sliding_window")
    ),
    "dflash": _block_method("hs_assets.drafts.dflash:DFlash"),
    "dspark": _block_method("hs_assets.drafts.dspark:DSpark"),
    "dflash2": _block_method("hs_assets.drafts.dflash2:DFlash2", served_as="dflash", needs_full_vocabulary=True),
    "dspine": _block_method("hs_assets.drafts.dspine:DSpine", served_as="dflash", needs_full_vocabulary=True),
    "mtp": MethodInfo(
        "hs_assets.drafts.mtp.model:Mtp",
        default_layers=[],
        keys=("heads",),
        full_vocabulary=True,
        target_may_ship=True,
        uses_target_classes=True,
        recipe_check="hs_assets.drafts.mtp.preflight:check_recipe",
    ),
}


def served_method(name: str) -> str:
    """Return the `method` of vLLM's speculative config for a draft of this type."""
    method = METHODS.get(name)
    return (method and method.served_as) or name


def method_name(draft_keys: Any) -> str:
    """Return the method that a `draft` section names before it is validated. The name may not be in the table."""
    if not isinstance(draft_keys, dict):
        return DEFAULT_METHOD
    return str(draft_keys.get("type", DEFAULT_METHOD)).strip().lower()
