"""`hs-assets gc`."""

import json
from contextlib import nullcontext
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from hs_assets.cli.arguments import AsJson
from hs_assets.cli.text import printable

if TYPE_CHECKING:
    from hs_assets.repair.garbage import Garbage

Forget = Annotated[list[str] | None, typer.Option(metavar="RECIPE", help="Free a retired recipe's data too.")]


def gc(
    delete: Annotated[bool, typer.Option("--delete", help="Delete what is listed.")] = False,
    forget: Forget = None,
    as_json: AsJson = False,
) -> None:
    """List what no recipe or kept version needs."""
    from hs_assets.cli.display import display
    from hs_assets.repair.garbage import Garbage
    from hs_assets.store.leases import sole
    from hs_assets.store.read_only import ReadOnlyStore
    from hs_assets.store.store import Store

    store = Store() if delete else ReadOnlyStore()
    deleting = delete and bool(store.names(""))
    with sole(store) if deleting else nullcontext(), display() as progress:
        garbage = Garbage(store, forget or ())
        if deleting:
            garbage.delete(progress)
    if not as_json:
        return _print(garbage, store.url(""), delete)
    found = {
        "deleted": delete,
        "bytes": garbage.bytes,
        "garbage": [{"path": item.path, "why": item.why, "bytes": item.bytes} for item in garbage.items],
        "compactions": [
            {"chunk": own.digest, "rows": len(own.rows), "bytes": own.bytes} for own in garbage.compactions
        ],
        "busy": garbage.busy,
        "foreign": garbage.foreign,
        "notes": garbage.notes,
    }
    print(json.dumps(found, indent=2))


def _print(garbage: "Garbage", root: str, deleted: bool) -> None:
    from rich.filesize import decimal

    # A line for each folder of chunks, and for each other thing.
    lines = sorted((item.why, "/".join(item.path.split("/")[:2]), item.bytes) for item in garbage.items)
    lines = [(why, "conversations" if own.startswith("conversations/") else own, size) for why, own, size in lines]
    for (why, folder), group in groupby(lines, lambda line: line[:2]):
        print(printable(f"{decimal(sum(size for *_, size in group)):>10}  in {folder}: {why}"))
    if compactions := garbage.compactions:
        rows, size = sum(len(own.rows) for own in compactions), sum(own.bytes for own in compactions)
        print(f"{decimal(size):>10}  in {len(compactions):,} chunks that stay: {rows:,} rows that no source has now")
    if garbage.busy:
        print("A run is at work, so chunks of current settings, drafts and checkpoints are left until it has ended.")
    if garbage.foreign:
        print(printable(f"Left alone: {len(garbage.foreign):,} files that are not ours, such as {garbage.foreign[0]}."))
    for note in garbage.notes:
        print(printable(note))
    if not garbage.items and not compactions:
        print(printable(f"Nothing to free in {root}."))
    else:
        total = decimal(garbage.bytes)
        print(f"Freed {total}." if deleted else f"Nothing was deleted. Add --delete to free {total}.")
