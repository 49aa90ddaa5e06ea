"""`hs-assets gc`."""

import json
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hs_assets.cli.arguments import AsJson
from hs_assets.cli.text import counted, printable

if TYPE_CHECKING:
    from hs_assets.tools.gc import Garbage

Forget = Annotated[
    list[str] | None, typer.Option(metavar="RECIPE", help="Also free the data of a recipe that you no longer use.")
]


def gc(
    delete: Annotated[bool, typer.Option("--delete", help="Delete it. Without this, nothing is changed.")] = False,
    forget: Forget = None,
    as_json: AsJson = False,
) -> None:
    """List the stored data that no recipe needs any more."""
    from hs_assets.cli.display import display
    from hs_assets.store.read_only import ReadOnlyStore
    from hs_assets.store.store import Store
    from hs_assets.tools.gc import Garbage, collect_garbage

    store = Store() if delete else ReadOnlyStore()
    with display() as progress:
        garbage = collect_garbage(store, forget or (), progress) if delete else Garbage(store, forget or ())
    if as_json:
        print(json.dumps(_as_json(garbage, delete), indent=2))
    else:
        _print_garbage(garbage, store.url(""), delete)


def _as_json(garbage: "Garbage", deleted: bool) -> dict[str, Any]:
    return {
        "deleted": deleted,
        "bytes": garbage.bytes,
        "garbage": [{"path": item.path, "why": item.why, "bytes": item.bytes} for item in garbage.items],
        "compactions": [
            {"chunk": compaction.digest, "rows": len(compaction.rows), "bytes": compaction.bytes}
            for compaction in garbage.compactions
        ],
        "busy": garbage.busy,
        "foreign": garbage.foreign,
        "notes": garbage.notes,
    }


def _print_garbage(garbage: "Garbage", store_url: str, deleted: bool) -> None:
    from rich.filesize import decimal

    sizes: Counter[tuple[str, str]] = Counter()
    for item in garbage.items:
        sizes[item.why, _folder_of(item.path)] += item.bytes
    for (why, folder), size in sorted(sizes.items()):
        print(printable(f"{decimal(size):>10}  in {folder}: {why}"))
    if garbage.compactions:
        size = sum(compaction.bytes for compaction in garbage.compactions)
        rows = counted(sum(len(compaction.rows) for compaction in garbage.compactions), "rows")
        chunks = counted(len(garbage.compactions), "chunks")
        print(f"{decimal(size):>10}  in {chunks} to compact: {rows} that no source has now")

    if garbage.busy:
        print("A run is in progress, so drafts, checkpoints, trials and current chunks are kept until it ends.")
    if garbage.foreign:
        files = counted(len(garbage.foreign), "files")
        print(printable(f"Left alone: {files} that hs-assets did not write, such as {garbage.foreign[0]}."))
    for note in garbage.notes:
        print(printable(note))

    if not garbage.items and not garbage.compactions:
        print(printable(f"Nothing to free in {store_url}."))
    elif deleted:
        print(f"Freed {decimal(garbage.bytes)}.")
    else:
        print(f"Nothing was deleted. Add --delete to free {decimal(garbage.bytes)}.")


def _folder_of(path: str) -> str:
    """Return the folder under which an item is listed, so that a stage's chunks share one line."""
    from hs_assets.store import paths

    if path.startswith("/"):  # a trial in the home, outside the store
        return path
    if path.startswith(f"{paths.conversations.folder()}/"):
        return paths.conversations.folder()
    return "/".join(path.split("/")[:2])
