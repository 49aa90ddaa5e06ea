"""Prints the result of `hs-assets plan` as text."""

from datetime import timedelta
from typing import Any

from rich.filesize import decimal

from hs_assets.cli.text import counted, printable
from hs_assets.recipe import Recipe


def print_plan(plan: dict[str, Any], recipe: Recipe) -> None:
    """Print the rows and tokens, the disk space, each stage's time and memory, and how the next run differs."""
    print(f"{counted(plan['rows'], 'rows')} in {counted(plan['chunks'], 'chunks')}, about {plan['tokens']:,} tokens")
    if recipe.answers.regenerate and plan["untimed"]:
        print("That counts the recorded answers. The target's answers may be much longer, especially if it reasons.")
    elif recipe.answers.regenerate:
        print("The target has answered only a sample of the rows, so these estimates are rough.")
    if plan["bytes"]:
        _print_disk_space(plan)
    else:
        print("No states are stored")
    if plan["untimed"]:
        print(printable(f"\nTime and memory were not measured. {plan['untimed']}"))
    else:
        _print_stages(plan, recipe)
    if plan["next_run"]:
        print("\nThese figures are for a whole run from nothing. The next run differs:")
        for difference in plan["next_run"]:
            print(printable(f"  {difference}"))


def _print_disk_space(plan: dict[str, Any]) -> None:
    stored = f", of which {decimal(plan['stored_bytes'])} are stored already" if plan["stored_bytes"] else ""
    print(f"States: {decimal(plan['bytes'])}{stored}")
    if plan["free_bytes"] is not None:
        fits = plan["bytes"] - plan["stored_bytes"] <= plan["free_bytes"]
        print(f"Free on the disk: {decimal(plan['free_bytes'])}{'' if fits else ', which is NOT ENOUGH'}")
    if plan["read_bytes_per_second"]:
        print(f"Training will read {decimal(plan['read_bytes_per_second'])} per second")


def _print_stages(plan: dict[str, Any], recipe: Recipe) -> None:
    print(f"\nFrom a short trial on {plan['device']}:")
    print(f"{'Stage':<12}{'Start-up':>10}{'Work':>20}{'Tokens/s':>12}{'Memory':>12}")
    for name, stage in plan["stages"].items():
        rest = f"{stage['tokens_per_second']:>12,}{decimal(stage['memory']):>12}" if "memory" in stage else ""
        start, work = (str(timedelta(seconds=stage[key])) for key in ("start_seconds", "seconds"))
        print(f"{name:<12}{start:>10}{work:>20}{rest}")
    ending = ". The evaluation's time is calculated" if "evaluation" in plan["stages"] else ", and then the evaluation"
    print(f"In all, about {timedelta(seconds=plan['seconds'])}{ending}")
    if recipe.cluster.ranks > 1:
        print(f"The draft's time is for one GPU. The recipe trains on {recipe.cluster.ranks}.")
