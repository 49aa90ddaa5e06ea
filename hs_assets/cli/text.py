"""Text on a terminal."""

import re


def printable(text: str) -> str:
    """Spell out control characters, so that data cannot move the cursor or recolour the screen."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, plural: str) -> str:
    return f"{number:,} {plural.removesuffix('s') if number == 1 else plural}"
