"""`hs-assets verify`."""

import json

from hs_assets.cli.arguments import AsJson, RecipeFile, pipeline_of
from hs_assets.cli.text import printable
from hs_assets.utils.errors import UserError

SHOWN = 20


def verify(recipe: RecipeFile, as_json: AsJson = False) -> None:
    """Check all that a recipe has stored, and mark what is damaged for the next run."""
    from rich.filesize import decimal

    from hs_assets.cli.display import display
    from hs_assets.defs.invalidate import invalidate_lost
    from hs_assets.defs.local.instance import has_local_database, local_instance, set_aside_damaged, usable_database
    from hs_assets.defs.planner import ChunkCache
    from hs_assets.tools.verify import verify

    pipeline = pipeline_of(recipe)
    with display() as progress:
        damage, size = verify(pipeline, progress)
    if has_local_database() and not pipeline.identity.holder():
        damage |= dict.fromkeys(set_aside_damaged(), "It was damaged, and is set aside. The next run rebuilds it.")
        with usable_database(), local_instance() as instance:
            damage |= invalidate_lost(pipeline, instance, ChunkCache()) | damage  # ours come first, and say more
    if as_json:
        found = [{"path": path, "problem": problem} for path, problem in damage.items()]
        print(json.dumps({"bytes": size, "damage": found}, indent=2))
    else:
        for path, problem in list(damage.items())[:SHOWN]:
            print(printable(f"{path}: {problem}"))
        if len(damage) > SHOWN:
            print(f"... and {len(damage) - SHOWN:,} more, which --json lists.")
        if not damage:
            print(f"No damage in {decimal(size)}." if size else "The store holds nothing for this recipe.")
    if damage:
        places = "one place" if len(damage) == 1 else f"{len(damage):,} places"
        raise UserError(f"Damage in {places}. `hs-assets run {recipe}` computes only what is missing now.")
