"""Encode text to token ids, without encoding twice what an earlier prompt held, or more than will be kept."""

import logging
from collections.abc import Iterable
from typing import Any

from hs_assets.tokens.end_of_turn import any_of

CACHE_CHARACTERS = 1 << 20
MARGIN = 64  # cutting a text may change up to this many of its last tokens
NEIGHBOURS = ("a", "a ", "a\n", " a", "\n\n", ">")  # texts beside which a marker is tried


class Encoder:
    """Encodes prompts piece by piece, and caches the pieces.

    A tokenizer encodes the text between two added tokens by itself. So a text can be cut before each of the `markers`
    from which turns are built, and each piece needs to be encoded only once.
    """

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
        self._special_token = clean[0] if clean else tokenizer.eos_token or ""
        self._cache: dict[str, list[int]] = {}
        self._cached_characters = 0
        # The last prompt, cut at its last marker. The next prompt usually starts with the same prefix.
        self._prefix = ""
        self._prefix_ids: list[int] = []
        self._last_piece = ""

    def encode_prompt(self, text: str, limit: int | None = None) -> list[int]:
        """Return a prompt's ids. For one of over `limit` tokens, they may stop anywhere past that limit."""
        start = len(self._prefix)
        if not (text.startswith(self._prefix) and self._marker.match(text, start)):
            start = 0
            self._prefix_ids = []
        for found in self._marker.finditer(text, start):
            piece = self._encode_cached(text[start : found.start()], limit)
            if limit is not None and len(self._prefix_ids) + len(piece) > limit:
                self._prefix = text[:start]
                return self._prefix_ids + piece
            self._prefix_ids += piece
            start = found.start()
        self._prefix = text[:start]
        self._last_piece = text[start:]
        return self._prefix_ids + self._encode_cached(self._last_piece, limit)

    def encode_continuation(self, pieces: list[str], limit: int) -> list[int]:
        """Return the ids of text that follows the last prompt. No token spans two pieces, or changes the prompt."""
        ids: list[int] = []
        for number, piece in enumerate(pieces):
            if len(ids) > limit:
                break
            after_prompt = self._encode_after(self._last_piece, piece, limit) if number == 0 else None
            ids += after_prompt or self.encode_mid_text(piece, limit)
        return ids

    def encode_mid_text(self, text: str, limit: int | None = None) -> list[int]:
        """Return the ids that a text has in the middle of another. SentencePiece puts a space before a text's start."""
        # A line break is tried first: a special token may swallow the blanks after it, or be followed by that space.
        for before in ("\n", self._special_token):
            if ids := self._encode_after(before, text, limit):
                return ids
        return self._encode_cached(text, limit)

    def _encode_after(self, before: str, text: str, limit: int | None) -> list[int] | None:
        """Return the ids that `text` has after `before`, or None if it changes the tokens of `before`."""
        known = self._encode_cached(before, None)
        joined = self._encode_cached(before + text, None if limit is None else limit + len(known))
        return joined[len(known) :] if joined[: len(known)] == known else None

    def _encode_cached(self, text: str, limit: int | None) -> list[int]:
        """Return a text's ids. Of a text far over `limit` tokens, only the start is encoded."""
        if text in self._cache:
            return self._cache[text]
        if limit is not None:
            size = 8 * (limit + MARGIN)
            while size < len(text):
                ids = self._encode(text[:size])
                if len(ids) > limit + MARGIN:
                    return ids[: limit + 1]
                size *= 4
        if self._cached_characters > CACHE_CHARACTERS:
            self._cache = {}
            self._cached_characters = 0
        self._cached_characters += len(text)
        self._cache[text] = self._encode(text)
        return self._cache[text]

    def _encode(self, text: str) -> list[int]:
        """Return a text's ids without special tokens, since the template prints the BOS itself."""
        if self._backend:
            return self._backend.encode(text, add_special_tokens=False).ids
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _cuts_cleanly(self, marker: str) -> bool:
        """Return whether cutting a text before this marker leaves its tokens unchanged."""
        return all(
            self._encode(text + marker + text) == self._encode(text) + self._encode(marker + text)
            for text in NEIGHBOURS
        )
