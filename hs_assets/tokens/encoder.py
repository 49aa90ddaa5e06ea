"""Text to token ids, without encoding again what an earlier prompt held, or more than will be kept."""

import logging
from collections.abc import Iterable
from typing import Any

from hs_assets.tokens.end_of_turn import any_of

CACHE_CHARACTERS = 1 << 20
MARGIN = 64  # tokens, within which cutting a text may change its last ones
NEIGHBOURS = ("a", "a ", "a\n", " a", "\n\n", ">")


class Encoder:
    """Tokenizers encode the text between added tokens apart. So a text is cut before each marker, and each piece
    is encoded once."""

    def __init__(self, tokenizer: Any, markers: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend:  # tokenizer.json may turn them on
            self._backend.no_truncation()
            self._backend.no_padding()
        else:  # Kimi's own code warns at every call that has an argument
            logging.getLogger(type(tokenizer).__module__).setLevel(logging.ERROR)
        added = "\0".join(tokenizer.get_added_vocab())
        clean = sorted(marker for marker in markers if added.count(marker) == 1 and self._cuts_cleanly(marker))
        self._marker = any_of(clean)
        self._anchor = clean[0] if clean else tokenizer.eos_token or ""
        self._pieces: dict[str, list[int]] = {}
        self._characters = 0
        self._stem, self._stem_ids, self._last = "", list[int](), ""

    def prompt(self, text: str, limit: int | None = None) -> list[int]:
        """Of a text that has more than `limit` tokens, only some more than that."""
        start = len(self._stem)
        if not (text.startswith(self._stem) and self._marker.match(text, start)):
            start, self._stem_ids = 0, []
        ids = self._stem_ids
        for found in self._marker.finditer(text, start):
            piece = self._piece(text[start : found.start()], limit)
            if limit is not None and len(ids) + len(piece) > limit:
                self._stem = text[:start]
                return ids + piece
            ids += piece
            start = found.start()
        self._stem, self._last = text[:start], text[start:]
        return ids + self._piece(self._last, limit)

    def continuation(self, pieces: list[str], limit: int) -> list[int]:
        """What follows the last prompt. No token spans two pieces, or changes the prompt."""
        ids: list[int] = []
        for number, piece in enumerate(pieces):
            if len(ids) > limit:
                break
            ids += (self._after(self._last, piece, limit) if number == 0 else None) or self.alone(piece, limit)
        return ids

    def alone(self, text: str, limit: int | None = None) -> list[int]:
        """As in the middle of a text: SentencePiece puts a space before a text's start."""
        # A special token may swallow the blanks after it, or be followed by that same space.
        for anchor in ("\n", self._anchor):
            if ids := self._after(anchor, text, limit):
                return ids
        return self._piece(text, limit)

    def _after(self, before: str, text: str, limit: int | None) -> list[int] | None:
        known = self._piece(before, None)
        joined = self._piece(before + text, None if limit is None else limit + len(known))
        return joined[len(known) :] if joined[: len(known)] == known else None

    def _piece(self, text: str, limit: int | None) -> list[int]:
        if (ids := self._pieces.get(text)) is not None:
            return ids
        if limit is not None:
            size = 8 * (limit + MARGIN)
            while size < len(text):
                if len(ids := self._encode(text[:size])) > limit + MARGIN:
                    return ids[: limit + 1]
                size *= 4
        if self._characters > CACHE_CHARACTERS:
            self._pieces, self._characters = {}, 0
        self._characters += len(text)
        ids = self._pieces[text] = self._encode(text)
        return ids

    def _encode(self, text: str) -> list[int]:
        """The template prints the BOS, so the tokenizer adds none."""
        if self._backend:
            return self._backend.encode(text, add_special_tokens=False).ids
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _cuts_cleanly(self, marker: str) -> bool:
        return all(
            self._encode(text + marker + text) == self._encode(text) + self._encode(marker + text)
            for text in NEIGHBOURS
        )
