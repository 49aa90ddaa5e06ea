"""Find the token with which a model ends its turn."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from os.path import commonprefix


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")


@dataclass(frozen=True)
class Ending:
    tail: str  # what the template prints after the text of a last turn
    generated: str  # what the model writes there, through the marker
    marker: str


def find_ending(tail: str, following: str, added: Collection[str], stops: Collection[str], eos: str) -> Ending:
    """`following` is what comes after the same text when another turn follows. `stops` are known to end a turn."""
    markers = any_of(token for token in added if token in tail or token in following)
    closing = list(markers.finditer(commonprefix([tail, following])))  # noqa: RUF071 (these are not paths)
    printed = list(markers.finditer(tail))
    # What closes every turn is better than what a template adds after the last only.
    for candidates in (closing, printed):
        if candidates:
            found = next((match for match in candidates if match[0] in stops), candidates[-1])
            return Ending(tail, tail[: found.end()], found[0])
    if text := tail.strip():
        return Ending(tail, tail.rstrip(), text)
    if header := markers.search(following):  # the turn is closed only by the header of the next
        return Ending(tail, following[: header.end()], header[0])
    return Ending(tail, eos, eos)


def find_call_ending(
    tail: str, following: str, added: Collection[str], stops: Collection[str], plain: Ending
) -> Ending:
    """The same for a turn that calls a tool, whose `tail` also closes the call."""
    if plain.marker not in plain.tail:
        rest = following.removeprefix(tail)
        header = any_of(token for token in added if token in rest).search(rest)
        return Ending("", rest[: header.end()], header[0]) if header else Ending("", plain.marker, plain.marker)
    printed = any_of(token for token in (*added, plain.marker) if token in tail).findall(tail) or [plain.marker]
    marker = next((token for token in printed if token in (*stops, plain.marker)), printed[-1])
    return Ending("", marker, marker)
