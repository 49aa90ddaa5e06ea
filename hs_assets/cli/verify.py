"""`hs-assets verify`."""

import json

from hs_assets.cli.arguments import AsJson, RecipeFile, open_pipeline
from hs_assets.cli.text import printable
from hs_assets.utils.errors import UserError

MAX_SHOWN = 20  # problems, without --json


def verify(recipe: RecipeFile, as_json: AsJson = False) -> None:
    """Check a recipe's stored data, and discard what is damaged. The next run recomputes it."""
    from hs_assets.cli.display import display
    from hs_assets.defs.local.sync import verify_database
    from hs_assets.tools.verify import verify

    pipeline = open_pipeline(recipe)
    with display() as progress:
        problems, size = verify(pipeline, progress)
    for path, problem in verify_database(pipeline).items():
        problems.setdefault(path, problem)  # the store's account of a problem says more than Dagster's
    if as_json:
        damage = [{"path": path, "problem": problem} for path, problem in problems.items()]
        print(json.dumps({"bytes": size, "damage": damage}, indent=2))
    else:
        _print_problems(problems, size)
    if problems:
        places = "one place" if len(problems) == 1 else f"{len(problems):,} places"
        raise UserError(f"Damage in {places}. `hs-assets run {recipe}` recomputes only what is now missing.")


def _print_problems(problems: dict[str, str], size: int) -> None:
    from rich.filesize import decimal

    for path, problem in list(problems.items())[:MAX_SHOWN]:
        print(printable(f"{path}: {problem}"))
    if len(problems) > MAX_SHOWN:
        print(f"... and {len(problems) - MAX_SHOWN:,} more, which --json lists.")
    if not problems:
        print(f"No damage in {decimal(size)}." if size else "The store holds nothing for this recipe.")
