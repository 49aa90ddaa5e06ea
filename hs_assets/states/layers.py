"""Decides which layers to capture. Id k is the output of layer k, counted from 0."""

from collections import Counter

from hs_assets.utils.errors import UserError

DFLASH_LAYERS = 5


def layer_ids(choice: str | list[int], num_layers: int) -> list[int]:
    """Return ascending ids for a preset or a list. With no ids, only the last state is captured."""
    if isinstance(choice, str):
        return _preset_ids(choice, num_layers)
    for layer, count in Counter(choice).items():
        if count > 1:
            raise UserError(f"states.layers repeats layer {layer}. List each layer once.")
        if not 0 <= layer < num_layers:
            raise UserError(
                f"states.layers: layer {layer} is out of range. The target has {num_layers} layers, "
                f"so ids run from 0 to {num_layers - 1}."
            )
    return sorted(choice)


def _preset_ids(preset: str, num_layers: int) -> list[int]:
    """Return what ModelOpt's `--aux-layers` gives. On a very shallow model some picks coincide, so there are fewer."""
    least = {"eagle": 2, "dflash": DFLASH_LAYERS}[preset]
    if num_layers < least:
        raise UserError(
            f"states.layers: the {preset} preset needs a target with at least {least} layers, and this one "
            f"has {num_layers}. List the ids instead."
        )
    if preset == "eagle":
        return sorted({1, max(0, num_layers // 2 - 1), max(0, num_layers - 4)})
    span = num_layers - 4  # from layer 1 to the third from last; halves round to even
    return sorted({round(1 + pick * span / (DFLASH_LAYERS - 1)) for pick in range(DFLASH_LAYERS)})


def layer_columns(stored: list[int], wanted: list[int]) -> list[int]:
    """Return where the wanted layers, and then the final hidden state, are in a token's states of the stored layers."""
    return [*map(stored.index, wanted), len(stored)]
