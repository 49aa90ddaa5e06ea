"""`hs-assets compare`, which puts drafts side by side."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from hs_assets.cli.arguments import AsJson
from hs_assets.cli.text import counted, printable


def compare(
    drafts: Annotated[
        list[str],
        typer.Argument(
            metavar="A B ...", help="Recipes, versions (recipe.yaml@v3 or v3) or folders. A is the baseline."
        ),
    ],
    recipe: Annotated[
        Path | None,
        typer.Option(help="The recipe that gives the target and the prompts. Default: the first one named."),
    ] = None,
    no_time: Annotated[bool, typer.Option("--no-time", help="Do not time the drafts in vLLM.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare drafts on the same prompts. Nothing is released."""
    from hs_assets.cli.display import display
    from hs_assets.tools import compare as tool

    with display() as progress:
        result = tool.compare(drafts, recipe, not no_time, progress)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    import pandas as pd

    print(printable(f"On the answers of {result['target']} to {counted(result['prompts'], 'prompts')}:"))
    table = pd.DataFrame([_cells(draft) for draft in result["drafts"]]).fillna("-")
    print(table.to_string(index=False))
    if not any(draft["speedups"] for draft in result["drafts"]):
        print("The speed-ups were not measured: that needs vLLM, evaluation.concurrency and no --no-time.")


def _cells(draft: dict[str, Any]) -> dict[str, str]:
    """Return a draft's row of the table, by the columns' headings."""
    change = "baseline" if draft["change"] is None else f"{draft['change']:+.1%}"
    if draft["interval"]:
        change += " ({:+.1%} to {:+.1%})".format(*draft["interval"])
    cells = {
        "Draft": printable(draft["name"]),
        "Method": f"{draft['method']}, {draft['draft_length']} drafted",
        "Acceptance length": f"{draft['acceptance_length']:.3f}",
        "Change (95%)": change,
    }
    cells |= {f"Speed-up at {load}": f"{speedup:.2f}" for load, speedup in draft["speedups"].items()}
    if cost := draft["cost"]:
        cells["Seconds to make"] = f"{sum(cost['seconds'].values()):,.0f}"
        cells["Trained tokens"] = f"{cost['trained_tokens']:,}"
    return cells
