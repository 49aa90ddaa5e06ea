"""The tags that a model puts around its reasoning."""

import re

from hs_assets.tokens.end_of_turn import any_of

USUAL = "<think>"
LAST_TAG = re.compile(r"([<\[◁][\w:|]+[>\]▷])\s*$")
CLOSER = re.compile(r"[<\[◁]/[\w:|]*(?:think|thought|reason)[\w|]*[>\]▷]", re.IGNORECASE)


def closer_of(opener: str) -> str:
    return f"{opener[0]}/{opener[1:]}"


class Tags:
    def __init__(self, source: str, prompt: str) -> None:
        """From the template's text and one of its prompts."""
        named = [closer.replace("/", "", 1) for closer in CLOSER.findall(source)]
        last = LAST_TAG.search(prompt)
        if last and CLOSER.fullmatch(closer_of(last[1])):
            named.insert(0, last[1])
        self.known = bool(named)
        self.opener = named[0] if named else USUAL
        self.closer = closer_of(self.opener)
        self._openers = sorted({self.opener, USUAL})  # data made by another model has the usual ones
        self.either = any_of([*self._openers, *map(closer_of, self._openers)])
        self.empty_block = re.compile(rf"\s*({re.escape(self.opener)})?\s*{re.escape(self.closer)}\s*")

    def closed_in(self, text: str) -> tuple[str, str]:
        """Return the template's own opening and closing tag if the text has the closing one, and else the usual."""
        opener = self.opener if self.closer in text else USUAL
        return opener, closer_of(opener)

    def split(self, content: str, cut: bool) -> tuple[str, str, str] | None:
        """The reasoning that starts an answer's text, the blanks after it and the rest. None if there is none."""
        for opener in self._openers:
            before, closed, after = content.partition(closer_of(opener))
            opened = before.lstrip().startswith(opener)
            # Where the prompt opens the block, a log holds only its end. An answer that speaks of the tag is neither.
            ends_text = opener not in before and (before[-1:].isalnum() or before.endswith(tuple("\n.!?。")))
            if (opened and (closed or cut)) or (closed and ends_text):
                rest = after.lstrip("\n")
                return before.lstrip().removeprefix(opener), after[: len(after) - len(rest)], rest
        return None
