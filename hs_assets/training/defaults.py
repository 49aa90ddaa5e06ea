"""The defaults of training that depend on the target's width and on the length of the run."""

from hs_assets.recipe.draft import DraftSettings

# The default peak learning rate is LR_TIMES_HIDDEN_SIZE over the hidden size, but at most MAX_DEFAULT_LR.
LR_TIMES_HIDDEN_SIZE = {"adamw": 1.2, "muon": 4.0}
MAX_DEFAULT_LR = {"adamw": 3e-3, "muon": 8e-3}
SHIPPED_LR_MULTIPLIER = 0.1  # for a draft that the target ships

MIN_WEIGHT_DECAY = 0.1
MAX_WEIGHT_DECAY = 0.4
TOTAL_DECAY = 4.0  # the weight decay times the peak learning rate times the steps

MIN_ANCHOR_SHARE = 0.25
ALL_ANCHORS_TOKENS = 12_000_000  # in a run of up to this many tokens, every answer token is an anchor


def default_learning_rate(optimizer: str, hidden_size: int, is_shipped: bool) -> float:
    """Return the peak learning rate of a training that is not a refresh."""
    rate = min(MAX_DEFAULT_LR[optimizer], LR_TIMES_HIDDEN_SIZE[optimizer] / hidden_size)
    return SHIPPED_LR_MULTIPLIER * rate if is_shipped else rate


def weight_decay(peak_learning_rate: float, steps: int, is_warm_start: bool) -> float:
    """Return Muon's weight decay. A short run needs more of it to forget its random weights and its early steps."""
    if is_warm_start:
        return MIN_WEIGHT_DECAY
    return min(max(TOTAL_DECAY / (peak_learning_rate * steps), MIN_WEIGHT_DECAY), MAX_WEIGHT_DECAY)


def with_anchor_share(settings: DraftSettings, trained_tokens: float) -> DraftSettings:
    """Return the settings with the default share of anchors for a run of this many tokens, over all its epochs.

    A block draft is still learning fast after a few million blocks, so a small corpus gives it more of its tokens.
    """
    if settings.anchor_share or "anchor_share" not in settings.method.keys:
        return settings
    share = ALL_ANCHORS_TOKENS / max(trained_tokens, 1)
    return settings.model_copy(update={"anchor_share": min(max(share, MIN_ANCHOR_SHARE), 1.0)})
