"""Prints a recipe's status as text."""

from pathlib import Path
from typing import Any

from rich.filesize import decimal

from hs_assets.cli.text import counted, printable

DRAFTS_IN_FULL = 3  # the newest ones. An older draft gets one line, unless it is released


def print_status(state: dict[str, Any]) -> None:
    """Print the rows, the stages, the drafts and the work that the sensor has given up on."""
    print_rows(state["rows"])
    _print_stages(state["stages"])
    for label, has_changed in state["changed"].items():
        if has_changed:
            print(printable(f"\nDataset '{label}' has changed since it was read. `hs-assets run` reads it again."))
    for draft in state["drafts"]:
        if draft["released"] or draft in state["drafts"][-DRAFTS_IN_FULL:]:
            print_draft(draft)
        else:
            print(_heading(draft))
    released = state["released"]
    if released and all(draft["version"] != released for draft in state["drafts"]):
        print(f"\nThe released draft, {released}, is lost. `hs-assets release` says how to fix that.")
    if production := state["production"]:
        lines = [production["message"], *production["problems"], f"Last read at {production['read_at'][:16]} UTC."]
        print(printable("\n" + "\n  ".join(lines)))
    for failure in state["given_up"]:
        print(printable(f"\n{failure['message']}"))


def print_rows(rows: dict[str, Any]) -> None:
    """Print how many rows were read and kept, and why the others were dropped."""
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


def print_draft(draft: dict[str, Any]) -> None:
    """Print a draft's origin, evaluation, gate decision and reports, and how to serve it."""
    print(_heading(draft))
    if draft.get("adapted"):
        print(f"  It is {draft['parent']}, adapted to new target weights on {counted(draft['new_rows'], 'rows')}.")
    elif draft["new_rows"]:
        print(f"  It is {draft['parent']}, refreshed with {counted(draft['new_rows'], 'new rows')}.")
    elif draft["parent"]:
        print(f"  No row is new, so it is the draft of {draft['parent']}. `run --from-scratch` forgets removed rows.")
    print_evaluation(draft)
    gate = draft["gate"]
    if gate:
        print(printable(f"  {'Passed the gate.' if gate['passed'] else 'REFUSED BY THE GATE.'} {gate['why']}"))
    if draft["report"]:
        print(printable(f"  Report: {_link(draft['report'])}"))
        print(printable(f"  Model card: {_link(draft['card'])}"))
    for problem in draft["problems"]:
        print(printable(f"  FAILED: {problem}"))
    if draft["released"] or not gate:  # a draft that was refused or replaced should not be served
        print_serving_commands(draft)


def print_serving_commands(metrics: dict[str, Any]) -> None:
    """Print the commands that serve a draft in vLLM and in SGLang, or why there is none."""
    if metrics["command"]:
        untried = "" if metrics["served"] else " (it has not been run in vLLM yet)"
        print(printable(f"  To serve it{untried}:\n    {metrics['command']}"))
    elif metrics["vllm_problem"]:
        print(printable(f"  {metrics['vllm_problem']}"))
    if metrics["sglang_command"]:
        print(printable(f"  In SGLang, where it has not been measured:\n    {metrics['sglang_command']}"))
    elif metrics["sglang_problem"]:
        print(printable(f"  {metrics['sglang_problem']}"))


def print_evaluation(metrics: dict[str, Any]) -> None:
    """Print a draft's acceptance lengths, overall and by category, and its speed-ups."""
    if metrics["measured_on"]:
        print(f"  Measured on {metrics['measured_on']}:")
    for kind in ("predicted", "served"):
        if metrics[kind]:
            print(f"  {kind}: {_acceptance(metrics[kind])}")
    categories = (metrics["served"] or metrics["predicted"] or {}).get("categories", {})
    if len(categories) > 1:
        for name, acceptance in categories.items():
            print(printable(f"    {name:.40}: {_acceptance(acceptance)}"))
    figures = metrics["served"] or metrics["predicted"] or {}
    if "later_turns" in figures:
        print(f"  on later turns: {_acceptance(figures['later_turns'])}")
    if len(figures.get("context_lengths", ())) > 1:
        for group in figures["context_lengths"]:
            print(f"    prompts from {group['from']:,} tokens: {_acceptance(group)}")
    if metrics.get("probabilistic"):
        print(f"  served with probabilistic drafts: {_acceptance(metrics['probabilistic'])}")
    for failure in metrics.get("timing_failures", ()):
        print(printable(f"  {failure}"))
    if metrics["speeds"]:
        _print_speeds(metrics["speeds"])


def _print_stages(stages: dict[str, dict[str, int]]) -> None:
    print(f"\n{'Stage':<14}{'Done':>12}{'Tokens':>16}{'Size':>12}")
    for name, stage in stages.items():
        done = f"{stage['done']}/{stage['total']}"
        tokens = f"{stage['tokens']:,}" if stage["tokens"] else ""
        size = decimal(stage["bytes"]) if stage["bytes"] else ""
        print(f"{name:<14}{done:>12}{tokens:>16}{size:>12}")


def _print_speeds(speeds: list[dict[str, Any]]) -> None:
    print(f"  {'Requests':>8}{'Drafted':>9}{'Acceptance length':>19}{'Tokens/s':>11}{'Speed-up':>10}")
    for speed in speeds:
        length = f"{speed['acceptance_length']:.2f}" if speed.get("acceptance_length") else ""
        row = f"{speed['concurrency']:>8}{speed['draft_length'] or 'none':>9}{length:>19}"
        print(f"  {row}{speed['tokens_per_second']:>11,.1f}{speed['speedup']:>9.2f}x{_interval(speed)}")
    if all(speed["speedup"] <= 1 for speed in speeds):
        print("  On this machine, the target is faster without the draft.")


def _heading(draft: dict[str, Any]) -> str:
    state = ""
    if draft["released"]:
        state = " (released)"
    elif draft["rolled_back"]:
        state = " (rolled back)"
    return printable(f"\nDraft {draft['version']}{state}: {draft['path']}")


def _link(location: str) -> str:
    return location if "://" in location else Path(location).as_uri()


def _interval(measurement: dict[str, Any]) -> str:
    return " (95%: {:.2f} to {:.2f})".format(*measurement["interval"]) if measurement.get("interval") else ""


def _acceptance(acceptance: dict[str, Any]) -> str:
    positions = ", ".join(f"{share:.0%}" for share in acceptance["per_position"])
    return f"acceptance length {acceptance['length']:.2f}{_interval(acceptance)}; accepted by position: {positions}"
