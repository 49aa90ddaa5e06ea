"""Has the target write a prompt in the place of a placeholder, and then answer it.

The target is given its chat template up to where a user's text starts, and continues from there. The method is that of
Magpie (Xu et al., 2024).
"""

import re
from collections.abc import Generator, Iterable
from dataclasses import replace
from itertools import takewhile

import xxhash

from hs_assets.answers.turns import Rewriter, Turns
from hs_assets.conversations.conversation import Conversation, InvalidRow
from hs_assets.conversations.synthesized import opening_of
from hs_assets.engines.generation import GenerationRequest, Reply
from hs_assets.store.fingerprints import fingerprint
from hs_assets.tokens.tokenizer import ChatTokenizer

NO_NEW_PROMPT = "no new prompt from the target"
ATTEMPTS = 6
MAX_PROMPT_TOKENS = 256
MIN_WORDS = 3
COMPARED_WORDS = 24  # prompts that agree in so many first words are repeats, whatever their case and punctuation
TEMPERATURE = 1.0
TOP_P = 0.98
WORD = re.compile(r"[\u3040-\u9fff]|\w+")  # Chinese and Japanese have no spaces, so each character counts


class Synthesizer:
    """Writes prompts that repeat neither each other nor those of the rows in `taken`."""

    def __init__(
        self, tokenizer: ChatTokenizer, rewriter: Rewriter, seed: int, max_length: int, taken: Iterable[Conversation]
    ) -> None:
        self._tokenizer = tokenizer
        self._rewriter = rewriter
        self._seed = seed
        self._max_length = max_length
        self._taken = {_identity(turn["content"]) for row in taken for turn in row.messages if turn["role"] == "user"}
        added = tokenizer.tokenizer.added_tokens_decoder
        self._markers = {number for number, token in added.items() if token.special}.union(tokenizer.stop_ids)
        first, second = (self._prompt_ids(text)[::-1] for text in ("a", "9"))
        self._after_prompt = _common_start(first, second)[::-1]  # what the template puts after a user's text

    def rewrite(self, row: Conversation) -> Turns:
        """Yield the requests for a placeholder's prompt and then for its answer. Raises InvalidRow."""
        opening = opening_of(row) or ""
        for attempt in range(ATTEMPTS):
            prompt = yield from self._write_prompt(row, opening, attempt)
            if len(WORD.findall(prompt)) >= MIN_WORDS and _identity(prompt) not in self._taken:
                self._taken.add(_identity(prompt))
                return (yield from self._rewriter.rewrite(replace(row, messages=[{"role": "user", "content": prompt}])))
        raise InvalidRow(NO_NEW_PROMPT, f"its {ATTEMPTS} tries were repeats, too short or endless")

    def _write_prompt(self, row: Conversation, opening: str, attempt: int) -> Generator[GenerationRequest, Reply, str]:
        """Yield one request, and return the user's turn that its reply makes, or nothing if that does not end."""
        start = _common_start(*(self._prompt_ids(f"{opening} {word}".strip()) for word in ("a", "the")))
        room = min(MAX_PROMPT_TOKENS, (self._max_length - len(start)) // 2)
        if room < 1 or not start:
            raise InvalidRow(NO_NEW_PROMPT, "the template leaves it no start or no room")
        stop_ids = sorted(self._markers.intersection(self._after_prompt[:1]).union(self._tokenizer.stop_ids))
        seed = int(fingerprint(self._seed, row.key, attempt), 16) % 2**31
        reply = yield GenerationRequest(start, room, stop_ids, TEMPERATURE, TOP_P, seed=seed, row_id=row.id)

        decode = self._tokenizer.tokenizer.decode
        if reply.token_ids:  # with the opening, since a tokenizer may drop the space before a first token
            text = decode([start[-1], *reply.token_ids]).removeprefix(decode(start[-1:]))
        else:
            text = reply.message["content"] if reply.message else ""
        # A turn ends at any special token, or where a template that has none goes on.
        endings = [decode([marker]) for marker in self._markers.intersection(reply.token_ids or stop_ids)]
        endings.append(decode(self._after_prompt).strip())
        end = min((text.index(ending) for ending in endings if ending and ending in text), default=None)
        return "" if end is None and reply.cut else (opening + text[:end]).strip()

    def _prompt_ids(self, text: str) -> list[int]:
        return self._tokenizer.prompt_ids([{"role": "user", "content": text}])


def _common_start(first: list[int], second: list[int]) -> list[int]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def _identity(prompt: str) -> int:
    """Return a hash that is equal for prompts that count as repeats."""
    return xxhash.xxh3_64_intdigest(" ".join(WORD.findall(prompt.casefold())[:COMPARED_WORDS]).encode())
