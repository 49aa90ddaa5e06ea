"""A recipe's status, for people."""

from typing import Any

from rich.filesize import decimal

from hs_assets.cli.text import printable


def print_rows(rows: dict[str, Any]) -> None:
    truncated = f" ({rows['truncated']:,} of them truncated)" if rows["truncated"] else ""
    print(f"Rows: {rows['read']:,} read, {rows['kept']:,} kept{truncated}")
    for reason, count in rows["dropped"].items():
        print(printable(f"  {count:,} dropped, {reason}: {rows['examples'][reason][0]}{', ...' if count > 1 else ''}"))


def print_stages(stages: dict[str, dict[str, int]]) -> None:
    print(f"\n{'Stage':<14}{'Done':>12}{'Tokens':>16}{'Size':>12}")
    for name, stage in stages.items():
        done, tokens = f"{stage['done']}/{stage['total']}", f"{stage['tokens']:,}" if stage["tokens"] else ""
        print(f"{name:<14}{done:>12}{tokens:>16}{decimal(stage['bytes']) if stage['bytes'] else '':>12}")


def print_draft(draft: dict[str, Any]) -> None:
    print(printable(f"\nDraft {draft['version']}{' (released)' if draft['released'] else ''}: {draft['path']}"))
    if predicted := draft["predicted"]:
        positions = ", ".join(f"{share:.0%}" for share in predicted["per_position"])
        print(f"  predicted: {predicted['length']:.2f} tokens a step; accepted by position: {positions}")
