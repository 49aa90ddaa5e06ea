"""Estimates a dataset's tokens, by reading every row and tokenizing a few thousand."""

import heapq
import random
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from hs_assets.conversations.conversation import Conversation, InvalidRow
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.progress import Progress

SAMPLE_ROWS = 5000
REMEMBERED_ROWS = 100_000  # the latest, which a later request of the same conversation may continue
CHARACTERS_PER_TOKEN = 4  # roughly. It only weights the sample


@dataclass
class TokenEstimate:
    """The size of one dataset."""

    rows: int = 0
    tokens: float = 0.0
    repeated_prompt_share: float = 0.0  # the share of the tokens that repeat an earlier row's prompt
    answer_ids: set[int] = field(default_factory=set)  # the trained token ids of the rows that were tokenized


class _Counts(NamedTuple):
    tokens: int = 0
    repeated: int = 0  # the tokens of the prefix that an earlier row has too
    repeated_prompt: int = 0  # the part of that prefix before its answer, which regeneration leaves as it is


class _SampledRow(NamedTuple):
    priority: float
    characters: int
    counts: _Counts


def estimate_tokens(
    rows: Iterable[Conversation],
    tokenizer: ChatTokenizer,
    max_length: int,
    progress: Progress,
    sample_rows: int = SAMPLE_ROWS,
) -> TokenEstimate:
    """Count the rows and estimate their tokens. The count of tokens is exact up to `sample_rows` rows.

    Beyond that it uses priority sampling, in which a row's chance to be drawn grows with its size. So a few huge rows
    are neither missed nor given too much weight. History that an earlier row had, as in a log of requests, is
    stored once and so counts once.
    """
    estimate = TokenEstimate()
    rng = random.Random(0)
    total_characters = 0
    heap: list[_SampledRow] = []  # the rows of the highest priority, and one more that gives the threshold
    earlier_rows = _EarlierRows()
    for row in rows:
        history = earlier_rows.add(row)
        longest = CHARACTERS_PER_TOKEN * max_length
        characters = max(1, min(_characters(row), longest) - (min(_characters(history), longest) if history else 0))
        estimate.rows += 1
        total_characters += characters
        progress.advance(1)
        priority = characters / (1 - rng.random())
        if len(heap) > sample_rows:
            if priority <= heap[0].priority:
                continue
            heapq.heappop(heap)
        counts = _count_tokens(row, history, tokenizer, estimate.answer_ids)
        heapq.heappush(heap, _SampledRow(priority, characters, counts))

    threshold = heapq.heappop(heap).priority if len(heap) > sample_rows else 0.0
    weighted = [(max(1.0, threshold / row.characters), row) for row in heap]  # by how many rows each stands for
    scale = total_characters / sum(weight * row.characters for weight, row in weighted)
    tokens, repeated, repeated_prompt = np.sum([weight * np.array(row.counts) for weight, row in weighted], axis=0)
    estimate.tokens = float(scale * (tokens - repeated))
    estimate.repeated_prompt_share = float(repeated_prompt / max(tokens, 1))
    return estimate


class _EarlierRows:
    """Hashes of the latest rows' messages."""

    def __init__(self) -> None:
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def add(self, row: Conversation) -> Conversation | None:
        """Remember the row, and return the longest earlier row that it continues, if there is one."""
        running_hash = hash(str(row.tools))
        shared = 0
        for length, message in enumerate(row.messages):
            if length and running_hash in self._hashes:
                shared = length
            running_hash = hash((running_hash, message["role"], message["content"]))
        if row.messages and row.messages[-1]["role"] == "assistant":
            self._hashes[running_hash] = None
        if len(self._hashes) > REMEMBERED_ROWS:
            self._hashes.popitem(last=False)
        if not shared:
            return None
        *context, answer = row.messages[:shared]
        return replace(row, messages=[*context, answer | {"train": True}])


def _count_tokens(
    row: Conversation, history: Conversation | None, tokenizer: ChatTokenizer, answer_ids: set[int]
) -> _Counts:
    """Return a row's counts of tokens, and add its trained tokens to `answer_ids`."""
    try:
        samples = tokenizer.samples(row)
        stored = tokenizer.samples(history)[-1] if history else None
    except InvalidRow:
        return _Counts()
    for sample in samples:
        answer_ids.update(token for token, trained in zip(sample.input_ids, sample.loss_mask, strict=True) if trained)
    tokens = sum(len(sample.input_ids) for sample in samples)
    if not stored:
        return _Counts(tokens)
    pairs = zip(stored.input_ids, samples[0].input_ids, strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    prompt = len(list(takewhile(lambda trained: not trained, stored.loss_mask)))
    return _Counts(tokens, shared, min(shared, prompt))


def _characters(row: Conversation) -> int:
    if row.input_ids is not None:
        return CHARACTERS_PER_TOKEN * len(row.input_ids)
    return len(str(row.messages)) + len(str(row.tools))
