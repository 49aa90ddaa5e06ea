"""Find the token with which a model ends its turn."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from os.path import commonprefix


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the texts, and prefers the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")


@dataclass(frozen=True)
class Ending:
    """How a turn ends."""

    tail: str  # what the template prints after the text of a last turn
    generated: str  # what the model writes there, up to and including the marker
    marker: str  # the token, or the text, that ends the turn


def find_ending(tail: str, following: str, added: Collection[str], stops: Collection[str], eos: str) -> Ending:
    """Return how a plain answer ends.

    The template prints `tail` after the text of a last turn, and `following` after the same text when another turn
    follows. `added` are the tokenizer's added tokens, and `stops` are those that are known to end a turn.
    """
    markers = any_of(token for token in added if token in tail or token in following)
    closing = list(markers.finditer(commonprefix([tail, following])))  # noqa: RUF071 (these are not paths)
    printed = list(markers.finditer(tail))
    # A token that closes every turn is better than one that the template adds only after the last.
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
    """Return how a turn that calls a tool ends. Its `tail` also closes the call, and `plain` is any other's ending."""
    if plain.marker not in plain.tail:  # turns are closed only by the header of the next
        rest = following.removeprefix(tail)
        header = any_of(token for token in added if token in rest).search(rest)
        return Ending("", rest[: header.end()], header[0]) if header else Ending("", plain.marker, plain.marker)
    printed = any_of(token for token in (*added, plain.marker) if token in tail).findall(tail) or [plain.marker]
    marker = next((token for token in printed if token in (*stops, plain.marker)), printed[-1])
    return Ending("", marker, marker)
