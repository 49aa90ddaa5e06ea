"""Warnings that a user must see before serving a recipe's released draft."""

from typing import Any

from hs_assets.cli.text import printable
from hs_assets.release.delivery import WEIGHTS_NOTES


def print_notes(state: dict[str, Any]) -> None:
    """Print what a recipe's status says about its released draft's target, and about the owner of its name."""
    if note := WEIGHTS_NOTES.get(state["released_for"]):
        print(f"\n{note}")
    if holder := state["name_held_by"]:
        print(printable(f"\nThis recipe's name belongs to {holder}. `hs-assets run` says what you can do."))
