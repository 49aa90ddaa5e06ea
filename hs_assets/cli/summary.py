"""A recipe's status, for people."""

from pathlib import Path
from typing import Any

from rich.filesize import decimal

from hs_assets.cli.text import counted, printable

IN_FULL = 3  # of the newest drafts. Older ones get a line, unless released.


def print_status(state: dict[str, Any]) -> None:
    print_rows(state["rows"])
    _print_stages(state["stages"])
    for label in (label for label, changed in state["changed"].items() if changed):
        print(printable(f"\nDataset '{label}' has changed since it was read. `hs-assets run` reads it again."))
    for draft in state["drafts"]:
        if draft["released"] or draft in state["drafts"][-IN_FULL:]:
            print_draft(draft)
        else:
            print(_heading(draft))
    if (released := state["released"]) and all(draft["version"] != released for draft in state["drafts"]):
        print(f"\nThe released draft, {released}, is lost. `hs-assets release` says how to fix that.")
    for trouble in state["given_up"]:
        print(printable(f"\n{trouble['message']}"))


def print_rows(rows: dict[str, Any]) -> None:
    truncated = f" ({rows['truncated']:,} of them truncated)" if rows["truncated"] else ""
    print(f"Rows: {rows['read']:,} read, {rows['kept']:,} kept{truncated}")
    if rows["answers_cut"]:
        print(f"  {rows['answers_cut']:,} answers were cut off by answers.max_tokens or tokens.max_length")
    for reason, count in rows["dropped"].items():
        print(printable(f"  {count:,} dropped, {reason}: {rows['examples'][reason][0]}{', ...' if count > 1 else ''}"))
    if unread := rows.get("unread_files"):
        print(printable(f"  {counted(unread, 'files')} not read, of an unknown format: {rows['unread_examples'][0]}"))
    if "no answer" in rows["dropped"]:
        print("  The target can write missing answers: set `answers: {regenerate: true}`.")


def _print_stages(stages: dict[str, dict[str, int]]) -> None:
    print(f"\n{'Stage':<14}{'Done':>12}{'Tokens':>16}{'Size':>12}")
    for name, stage in stages.items():
        done, tokens = f"{stage['done']}/{stage['total']}", f"{stage['tokens']:,}" if stage["tokens"] else ""
        print(f"{name:<14}{done:>12}{tokens:>16}{decimal(stage['bytes']) if stage['bytes'] else '':>12}")


def _heading(draft: dict[str, Any]) -> str:
    state = " (released)" if draft["released"] else " (rolled back)" if draft["rolled_back"] else ""
    return printable(f"\nDraft {draft['version']}{state}: {draft['path']}")


def print_draft(draft: dict[str, Any]) -> None:
    print(_heading(draft))
    if draft["new_rows"]:
        print(f"  It is {draft['parent']}, refreshed with {counted(draft['new_rows'], 'new rows')}.")
    elif draft["parent"]:
        print(f"  No row is new, so it is the draft of {draft['parent']}. `run --from-scratch` forgets removed rows.")
    print_evaluation(draft)
    if gate := draft["gate"]:
        print(printable(f"  {'Passed the gate.' if gate['passed'] else 'REFUSED BY THE GATE.'} {gate['why']}"))
    for label, name in (("Report", "report"), ("Model card", "card")) if draft["report"] else ():
        print(printable(f"  {label}: {draft[name] if '://' in draft[name] else Path(draft[name]).as_uri()}"))
    for problem in draft["problems"]:
        print(printable(f"  FAILED: {problem}"))
    if draft["released"] or not gate:  # one that was refused or replaced is not for serving
        print_command(draft)


def print_command(found: dict[str, Any]) -> None:
    if found["command"]:
        untried = "" if found["served"] else " (it has not been run in vLLM yet)"
        print(printable(f"  To serve it{untried}:\n    {found['command']}"))
    elif found["vllm_problem"]:
        print(printable(f"  {found['vllm_problem']}"))
    if found["sglang_command"]:
        print(printable(f"  In SGLang, where it has not been measured:\n    {found['sglang_command']}"))
    elif found["sglang_problem"]:
        print(printable(f"  {found['sglang_problem']}"))


def print_evaluation(found: dict[str, Any]) -> None:
    if found["measured_on"]:
        print(f"  Measured on {found['measured_on']}:")
    for kind in ("predicted", "served"):
        if found[kind]:
            print(f"  {kind}: {_acceptance(found[kind])}")
    categories = (found["served"] or found["predicted"] or {}).get("categories", {})
    for name, figures in categories.items() if len(categories) > 1 else ():
        print(printable(f"    {name:.40}: {_acceptance(figures)}"))
    if found["speeds"]:
        print(f"  {'Requests':>8}{'Drafted':>9}{'Acceptance length':>19}{'Tokens/s':>11}{'Speed-up':>10}")
        for speed in found["speeds"]:
            length = f"{speed['acceptance_length']:.2f}" if speed.get("acceptance_length") else ""
            row = f"{speed['concurrency']:>8}{speed['draft_length'] or 'none':>9}{length:>19}"
            print(f"  {row}{speed['tokens_per_second']:>11,.1f}{speed['speedup']:>9.2f}x{_interval(speed)}")
        if all(speed["speedup"] <= 1 for speed in found["speeds"]):
            print("  On this machine, the target is faster without the draft.")


def _interval(figures: dict[str, Any]) -> str:
    return " (95%: {:.2f} to {:.2f})".format(*figures["interval"]) if figures.get("interval") else ""


def _acceptance(figures: dict[str, Any]) -> str:
    positions = ", ".join(f"{share:.0%}" for share in figures["per_position"])
    return f"acceptance length {figures['length']:.2f}{_interval(figures)}; accepted by position: {positions}"
