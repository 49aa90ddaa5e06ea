"""A plan, for people."""

from datetime import timedelta
from typing import Any

from rich.filesize import decimal

from hs_assets.cli.text import counted, printable
from hs_assets.recipe import Recipe


def print_plan(plan: dict[str, Any], recipe: Recipe) -> None:
    print(f"{counted(plan['rows'], 'rows')} in {counted(plan['chunks'], 'chunks')}, about {plan['tokens']:,} tokens")
    if recipe.answers.regenerate and plan["untimed"]:
        print("That is with the recorded answers. The target's own may be much longer, above all if it reasons.")
    elif recipe.answers.regenerate:
        print("The target has answered only a few rows, so every figure is rough.")
    if plan["bytes"]:
        _print_bytes(plan)
    else:
        print("No states are stored")
    if plan["untimed"]:
        print(printable(f"\nTime and memory were not measured. {plan['untimed']}"))
        return
    print(f"\nFrom a short trial on {plan['device']}:\n{'Stage':<10}{'Time':>20}{'Tokens/s':>12}{'Memory':>12}")
    for name, stage in plan["stages"].items():
        rest = f"{stage['tokens_per_second']:>12,}{decimal(stage['memory']):>12}" if "memory" in stage else ""
        print(f"{name:<10}{timedelta(seconds=stage['seconds'])!s:>20}{rest}")
    if (ranks := recipe.cluster.ranks) > 1:
        print(f"The draft's time is for one GPU. The recipe shares it among {ranks}.")


def _print_bytes(plan: dict[str, Any]) -> None:
    stored = f", of which {decimal(plan['stored_bytes'])} are stored already" if plan["stored_bytes"] else ""
    print(f"States: {decimal(plan['bytes'])}{stored}")
    if (free := plan["free_bytes"]) is not None:
        fits = plan["bytes"] - plan["stored_bytes"] <= free
        print(f"Free on the disk: {decimal(free)}{'' if fits else ', which is NOT ENOUGH'}")
    if rate := plan["read_bytes_per_second"]:
        print(f"Training will read {decimal(rate)} a second")
