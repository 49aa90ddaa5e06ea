"""Formats text for a terminal."""

import re


def printable(text: str) -> str:
    """Return the text with its control characters escaped, so that data cannot move the cursor or change colours."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, plural: str) -> str:
    """Return a number with its noun, such as "1 row" or "2,000 rows"."""
    return f"{number:,} {plural.removesuffix('s') if number == 1 else plural}"
