"""What a person must know before serving a recipe's released draft."""

from collections.abc import Iterator
from typing import Any

from hs_assets.cli.text import printable
from hs_assets.pipeline.drafts import ANOTHER_TARGET, EARLIER_WEIGHTS, UNKNOWN_WEIGHTS

WEIGHTS = {
    EARLIER_WEIGHTS: "The released draft is for earlier weights of the target, so it may be accepted less.",
    ANOTHER_TARGET: "The released draft is for earlier weights of another shape or tokenizer. "
    "It CANNOT be served with the recipe's target.",
    UNKNOWN_WEIGHTS: "No run has seen the target's files as they are now, so the released draft may be for earlier "
    "weights. `hs-assets run` looks at them.",
}


def print_notes(state: dict[str, Any]) -> None:
    """Print what a recipe's status says about its name's owner and its released draft's target."""
    for note in _notes(state):
        print(printable(f"\n{note}"))


def _notes(state: dict[str, Any]) -> Iterator[str]:
    if note := WEIGHTS.get(state["released_for"]):
        yield note
    if holder := state["name_held_by"]:
        yield f"This recipe's name belongs to {holder}. `hs-assets run` says how to go on."
