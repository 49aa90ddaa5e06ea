"""Warnings that a user must see before serving a recipe's released draft."""

from typing import Any

from hs_assets.cli.text import printable
from hs_assets.pipeline.drafts import ANOTHER_TARGET, EARLIER_WEIGHTS, UNKNOWN_WEIGHTS

WEIGHTS_NOTES = {
    EARLIER_WEIGHTS: "The released draft is for earlier weights of the target, so its acceptance length may be lower.",
    ANOTHER_TARGET: "The released draft is for earlier weights of another shape or tokenizer. "
    "It CANNOT be served with the recipe's target.",
    UNKNOWN_WEIGHTS: "No run has seen the target's files as they are now, so the released draft may be for earlier "
    "weights. `hs-assets run` checks them.",
}


def print_notes(state: dict[str, Any]) -> None:
    """Print what a recipe's status says about its released draft's target, and about the owner of its name."""
    if note := WEIGHTS_NOTES.get(state["released_for"]):
        print(f"\n{note}")
    if holder := state["name_held_by"]:
        print(printable(f"\nThis recipe's name belongs to {holder}. `hs-assets run` says what you can do."))
