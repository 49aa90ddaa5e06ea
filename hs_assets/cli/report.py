"""A recipe's status, for people."""

from pathlib import Path
from typing import Any

from rich.filesize import decimal

from hs_assets.cli.text import printable


def print_rows(rows: dict[str, Any]) -> None:
    truncated = f" ({rows['truncated']:,} of them truncated)" if rows["truncated"] else ""
    print(f"Rows: {rows['read']:,} read, {rows['kept']:,} kept{truncated}")
    if rows["answers_cut"]:
        print(f"  {rows['answers_cut']:,} answers were cut off by answers.max_tokens or tokens.max_length")
    for reason, count in rows["dropped"].items():
        print(printable(f"  {count:,} dropped, {reason}: {rows['examples'][reason][0]}{', ...' if count > 1 else ''}"))
    if "no answer" in rows["dropped"]:
        print("  The target can write missing answers: set `answers: {regenerate: true}`.")


def print_stages(stages: dict[str, dict[str, int]]) -> None:
    print(f"\n{'Stage':<14}{'Done':>12}{'Tokens':>16}{'Size':>12}")
    for name, stage in stages.items():
        done, tokens = f"{stage['done']}/{stage['total']}", f"{stage['tokens']:,}" if stage["tokens"] else ""
        print(f"{name:<14}{done:>12}{tokens:>16}{decimal(stage['bytes']) if stage['bytes'] else '':>12}")


def print_notes(state: dict[str, Any]) -> None:
    for label in (label for label, changed in state["changed"].items() if changed):
        print(printable(f"\nDataset '{label}' has changed since it was read. `hs-assets run` reads it again."))


def print_draft(draft: dict[str, Any]) -> None:
    state = " (released)" if draft["released"] else " (rolled back)" if draft["rolled_back"] else ""
    print(printable(f"\nDraft {draft['version']}{state}: {draft['path']}"))
    if draft["new_rows"]:
        print(f"  It is {draft['parent']}, refreshed with {draft['new_rows']:,} new rows.")
    elif draft["parent"]:
        print(f"  No row is new, so it is the draft of {draft['parent']}. `run --from-scratch` forgets removed rows.")
    print_evaluation(draft)
    if gate := draft["gate"]:
        print(printable(f"  {'Passed the gate.' if gate['passed'] else 'REFUSED BY THE GATE.'} {gate['why']}"))
    for label, name in (("Report", "report"), ("Model card", "card")) if draft["report"] else ():
        print(printable(f"  {label}: {draft[name] if '://' in draft[name] else Path(draft[name]).as_uri()}"))
    for problem in draft["problems"]:
        print(printable(f"  FAILED: {problem}"))


def print_evaluation(found: dict[str, Any]) -> None:
    for kind in ("predicted", "served"):
        if found[kind]:
            print(f"  {kind}: {_acceptance(found[kind])}")
    categories = (found["served"] or found["predicted"] or {}).get("categories", {})
    for name, figures in categories.items() if len(categories) > 1 else ():
        print(printable(f"    {name:.40}: {_acceptance(figures)}"))
    if found["speeds"]:
        print(f"  {'At once':>8}{'Drafted':>9}{'Tokens/s':>11}{'Speed-up':>10}")
        for speed in found["speeds"]:
            rate, gain = speed["tokens_per_second"], speed["speedup"]
            print(f"  {speed['concurrency']:>8}{speed['draft_length'] or 'none':>9}{rate:>11,.1f}{gain:>9.2f}x")
        print(f"  {found['same_text']:.0%} of greedy answers are the same without the draft.")
        if all(speed["speedup"] <= 1 for speed in found["speeds"]):
            print("  On this machine, the target is faster without the draft.")
    if found["command"]:
        print(printable(f"  {found['command']}"))


def _acceptance(figures: dict[str, Any]) -> str:
    interval = " (95%: {:.2f} to {:.2f})".format(*figures["interval"]) if figures.get("interval") else ""
    positions = ", ".join(f"{share:.0%}" for share in figures["per_position"])
    return f"{figures['length']:.2f} tokens a step{interval}; accepted by position: {positions}"
