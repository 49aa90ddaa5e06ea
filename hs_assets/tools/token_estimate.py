"""Estimates a dataset's tokens, by reading every row and tokenizing a few thousand."""

import heapq
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hs_assets.conversations.conversation import Conversation, InvalidRow
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.progress import Progress

SAMPLE_ROWS = 5000
CHARACTERS_PER_TOKEN = 4  # roughly. It only weights the sample


@dataclass
class TokenEstimate:
    """The size of one dataset."""

    rows: int = 0
    tokens: float = 0.0
    answer_ids: set[int] = field(default_factory=set)  # the trained token ids of the rows that were tokenized


class _SampledRow(NamedTuple):
    priority: float
    characters: int
    tokens: int


def estimate_tokens(
    rows: Iterable[Conversation],
    tokenizer: ChatTokenizer,
    max_length: int,
    progress: Progress,
    sample_rows: int = SAMPLE_ROWS,
) -> TokenEstimate:
    """Count the rows and estimate their tokens. The count of tokens is exact up to `sample_rows` rows.

    Beyond that it uses priority sampling, in which a row's chance to be drawn grows with its size. So a few huge rows
    are neither missed nor given too much weight.
    """
    estimate = TokenEstimate()
    rng = random.Random(0)
    total_characters = 0
    heap: list[_SampledRow] = []  # the rows of the highest priority, and one more that gives the threshold
    for row in rows:
        characters = min(_characters(row), CHARACTERS_PER_TOKEN * max_length)
        estimate.rows += 1
        total_characters += characters
        progress.advance(1)
        priority = characters / (1 - rng.random())
        if len(heap) > sample_rows:
            if priority <= heap[0].priority:
                continue
            heapq.heappop(heap)
        heapq.heappush(heap, _SampledRow(priority, characters, _tokenize(row, tokenizer, estimate.answer_ids)))

    threshold = heapq.heappop(heap).priority if len(heap) > sample_rows else 0.0
    weighted = [(max(1.0, threshold / row.characters), row) for row in heap]  # by how many rows each stands for
    tokens = sum(weight * row.tokens for weight, row in weighted)
    estimate.tokens = total_characters * tokens / sum(weight * row.characters for weight, row in weighted)
    return estimate


def _tokenize(row: Conversation, tokenizer: ChatTokenizer, answer_ids: set[int]) -> int:
    """Return the number of tokens in a row's samples, and add their trained tokens to `answer_ids`."""
    try:
        samples = tokenizer.samples(row)
    except InvalidRow:
        return 0
    for sample in samples:
        answer_ids.update(token for token, trained in zip(sample.input_ids, sample.loss_mask, strict=True) if trained)
    return sum(len(sample.input_ids) for sample in samples)


def _characters(row: Conversation) -> int:
    if row.input_ids is not None:
        return CHARACTERS_PER_TOKEN * len(row.input_ids)
    return len(str(row.messages)) + len(str(row.tools))
