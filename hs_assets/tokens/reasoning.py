"""Find the tags that a model puts around its reasoning, and split an answer's text at them."""

import re

from hs_assets.tokens.end_of_turn import any_of

DEFAULT_OPENER = "<think>"
LAST_TAG = re.compile(r"([<\[◁][\w:|]+[>\]▷])\s*$")
CLOSER = re.compile(r"[<\[◁]/[\w:|]*(?:think|thought|reason)[\w|]*[>\]▷]", re.IGNORECASE)


def closer_of(opener: str) -> str:
    return f"{opener[0]}/{opener[1:]}"


class ReasoningTags:
    """A template's reasoning tags, detected from its Jinja source and one of its prompts."""

    def __init__(self, source: str, prompt: str) -> None:
        openers = [closer.replace("/", "", 1) for closer in CLOSER.findall(source)]
        last = LAST_TAG.search(prompt)
        if last and CLOSER.fullmatch(closer_of(last[1])):
            openers.insert(0, last[1])
        self.detected = bool(openers)
        self.opener = openers[0] if openers else DEFAULT_OPENER
        self.closer = closer_of(self.opener)
        self._openers = sorted({self.opener, DEFAULT_OPENER})  # data made by another model has the default tags
        self.any_tag = any_of([*self._openers, *map(closer_of, self._openers)])
        self.empty_block = re.compile(rf"\s*({re.escape(self.opener)})?\s*{re.escape(self.closer)}\s*")

    def closed_in(self, text: str) -> tuple[str, str]:
        """Return the template's own opening and closing tag if the text has the closing one, else the default."""
        opener = self.opener if self.closer in text else DEFAULT_OPENER
        return opener, closer_of(opener)

    def split(self, content: str, cut: bool) -> tuple[str, str, str] | None:
        """Return the reasoning that starts an answer, the line breaks after it and the rest, or None if it has none."""
        for opener in self._openers:
            before, closed, after = content.partition(closer_of(opener))
            opened = before.lstrip().startswith(opener)
            # Where the prompt opens the block, a log has only the closing tag. An answer may also just mention it.
            closes_a_sentence = opener not in before and (before[-1:].isalnum() or before.endswith(tuple("\n.!?。")))
            if (opened and (closed or cut)) or (closed and closes_a_sentence):
                rest = after.lstrip("\n")
                return before.lstrip().removeprefix(opener), after[: len(after) - len(rest)], rest
        return None
