"""The report's answer to "should I deploy this?", in words."""

from dataclasses import dataclass
from typing import Any

from hs_assets.registry.releases import Releases
from hs_assets.registry.speeds import fastest

# A version's states.
RELEASED = "Released"
SUPERSEDED = "Superseded"
ROLLED_BACK = "Rolled back"
NOT_RELEASED = "Not released"

Row = dict[str, Any]  # of `speedups`


@dataclass(frozen=True)
class Advice:
    tone: str  # "good", "mixed" or "bad"
    answer: str
    reason: str


def state_of(releases: Releases, version: str) -> str:
    """Return whether a version is released now, and if not, why."""
    if version == releases.pointer.released:
        return RELEASED
    if releases.draft_path(version) in releases.pointer.withdrawn:
        return ROLLED_BACK
    last = releases.last_decision(version)
    return SUPERSEDED if last and last.passed else NOT_RELEASED


def served_speeds(speeds: list[Row], options: dict[str, Any] | None) -> list[Row]:
    """Return the row of each concurrency, at the draft length that the serving command has there.

    Where the command turns drafting off, that is the row of the target alone.
    """
    best = fastest(speeds)
    if not best:
        return []
    options = options or {}
    length = options.get("num_speculative_tokens", best["draft_length"])
    schedule = options.get("num_speculative_tokens_per_batch_size", [])

    def length_at(concurrency: int) -> int:
        return next((tier for smallest, _, tier in reversed(schedule) if smallest <= concurrency), length)

    rows = [row for row in speeds if row["draft_length"] == length_at(row["concurrency"])]
    return sorted(rows, key=lambda row: row["concurrency"])


def advise(draft: dict[str, Any], state: str, released: str | None, loads: list[Row]) -> Advice:
    """Return whether to deploy a draft that `Drafts.describe` has described. `loads` are its `served_speeds`."""
    instead = f"{released} is released." if released else "No version is released."
    if draft["problems"]:
        return Advice("bad", "Do not deploy this version.", " ".join(draft["problems"]))
    if state in (ROLLED_BACK, SUPERSEDED):
        return Advice("bad", "Do not deploy this version.", f"It was {state.lower()}. {instead}")
    if state == NOT_RELEASED and draft["gate"]:
        return Advice("bad", "Do not deploy this version.", f"The gate refused it. {draft['gate']['why']}")
    if state == NOT_RELEASED:
        return Advice("mixed", "Wait for the gate.", f"This version has not been judged yet. {instead}")
    return _by_speed(loads, draft["accelerator"])


def _by_speed(loads: list[Row], on_accelerator: bool) -> Advice:
    drafting = [row for row in loads if row["draft_length"]]
    if not drafting:
        reason = "Its speed-up has not been measured, and accepted tokens alone do not show that it is faster."
        return Advice("mixed", "Time it before you deploy it.", reason)
    worst = min(drafting, key=lambda row: row["speedup"])
    best = max(drafting, key=lambda row: row["speedup"])
    reason = f"At its worst, {_in_words(worst)}."
    if best is not worst:
        reason += f" At its best, {_in_words(best)}."
    if idle := [row for row in loads if not row["draft_length"]]:
        reason += f" With {_load(idle[0])}, drafting does not pay, and the serving command turns it off."
    if not on_accelerator:
        return Advice("mixed", "Time it on a GPU before you deploy it.", f"It was timed on a CPU. {reason}")
    gaining = [row for row in drafting if min(row["interval"] or [row["speedup"]]) > 1]
    if len(gaining) == len(loads):
        return Advice("good", "Deploy it: it is faster at every load that was timed.", reason)
    if gaining:
        return Advice("mixed", "Deploy it only for loads at which it is faster.", reason)
    return Advice("bad", "Do not deploy it for speed: it is not clearly faster at any load.", reason)


def _in_words(row: Row) -> str:
    speedup = row["speedup"]
    change = f"{speedup:.2f} times as fast as" if speedup >= 1 else f"{1 - speedup:.1%} slower than"
    is_noise = row["interval"] and row["interval"][0] <= 1 <= row["interval"][1]
    return f"with {_load(row)}, it is {change} the target alone" + (", which is within the noise" if is_noise else "")


def _load(row: Row) -> str:
    return "one request at a time" if row["concurrency"] == 1 else f"{row['concurrency']:,} requests at once"
