"""A plan, for people."""

from datetime import timedelta
from typing import Any

from rich.filesize import decimal


def print_plan(plan: dict[str, Any]) -> None:
    print(f"{plan['rows']:,} rows in {plan['chunks']:,} chunks, about {plan['tokens']:,} tokens")
    if plan["bytes"]:
        _print_bytes(plan)
    else:
        print("No states are stored")
    print(f"\nFrom a short trial on {plan['device']}:\n{'Stage':<10}{'Time':>20}{'Tokens/s':>12}{'Memory':>12}")
    for name, stage in plan["stages"].items():
        rest = f"{stage['tokens_per_second']:>12,}{decimal(stage['memory']):>12}" if "memory" in stage else ""
        print(f"{name:<10}{timedelta(seconds=stage['seconds'])!s:>20}{rest}")
    if "answers" in plan["stages"]:
        print("\nThe target has answered only the trial's rows, so every figure is rough.")


def _print_bytes(plan: dict[str, Any]) -> None:
    stored = f", of which {decimal(plan['stored_bytes'])} are stored already" if plan["stored_bytes"] else ""
    print(f"States: {decimal(plan['bytes'])}{stored}")
    if (free := plan["free_bytes"]) is not None:
        fits = plan["bytes"] - plan["stored_bytes"] <= free
        print(f"Free on the disk: {decimal(free)}{'' if fits else ', which is NOT ENOUGH'}")
    print(f"Training will read {decimal(plan['read_bytes_per_second'])} a second")
