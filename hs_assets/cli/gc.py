"""`hs-assets gc`."""

import json
from contextlib import nullcontext
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from hs_assets.cli.arguments import AsJson
from hs_assets.cli.text import printable

if TYPE_CHECKING:
    from hs_assets.tools.gc import Garbage

Forget = Annotated[list[str] | None, typer.Option(metavar="RECIPE", help="Free a retired recipe's data too.")]


def gc(
    delete: Annotated[bool, typer.Option("--delete", help="Delete what is listed.")] = False,
    forget: Forget = None,
    as_json: AsJson = False,
) -> None:
    """List what no recipe or kept version needs."""
    from hs_assets.cli.display import display
    from hs_assets.store.leases import exclusive
    from hs_assets.store.read_only import ReadOnlyStore
    from hs_assets.store.store import Store
    from hs_assets.tools.gc import Garbage

    store = Store() if delete else ReadOnlyStore()
    with exclusive(store) if delete and store.names("") else nullcontext(), display() as progress:
        garbage = Garbage(store, forget or ())
        if delete:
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


def _folder_of(path: str) -> str:
    """Return the folder under which an item is listed. An absolute path lies outside the store, and stands alone."""
    if path.startswith("/"):
        return path
    return "conversations" if path.startswith("conversations/") else "/".join(path.split("/")[:2])


def _print(garbage: "Garbage", root: str, deleted: bool) -> None:
    from rich.filesize import decimal

    # A line for each folder of chunks, and for each other thing.
    lines = sorted((item.why, _folder_of(item.path), item.bytes) for item in garbage.items)
    for (why, folder), group in groupby(lines, lambda line: line[:2]):
        print(printable(f"{decimal(sum(size for *_, size in group)):>10}  in {folder}: {why}"))
    if compactions := garbage.compactions:
        rows, size = sum(len(own.rows) for own in compactions), sum(own.bytes for own in compactions)
        print(f"{decimal(size):>10}  in {len(compactions):,} chunks that stay: {rows:,} rows that no source has now")
    if garbage.busy:
        print("A run is at work, so chunks of current settings, drafts, checkpoints and trials stay until it ends.")
    if garbage.foreign:
        print(printable(f"Left alone: {len(garbage.foreign):,} files that are not ours, such as {garbage.foreign[0]}."))
    for note in garbage.notes:
        print(printable(note))
    if not garbage.items and not compactions:
        print(printable(f"Nothing to free in {root}."))
    else:
        total = decimal(garbage.bytes)
        print(f"Freed {total}." if deleted else f"Nothing was deleted. Add --delete to free {total}.")
