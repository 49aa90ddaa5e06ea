"""Count a dataset's tokens by reading every row and tokenizing a few thousand."""

import heapq
import random
from collections.abc import Iterable
from dataclasses import dataclass, field

from hs_assets.conversations.conversation import Conversation, InvalidRow
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.progress import Progress

SAMPLE_ROWS = 5000


@dataclass
class Census:
    rows: int = 0
    tokens: float = 0.0
    answer_ids: set[int] = field(default_factory=set)  # of the rows that were tokenized


def take_census(
    rows: Iterable[Conversation],
    sampler: ChatTokenizer,
    max_length: int,
    progress: Progress,
    sample_rows: int = SAMPLE_ROWS,
) -> Census:
    """Exact up to `sample_rows` rows. Past that it is a priority sample, in which a row's chance follows its size,
    so that a few huge rows neither escape nor sway it."""
    census, chance, total_size = Census(), random.Random(0), 0
    kept: list[tuple[float, int, int]] = []  # priority, size and tokens
    for row in rows:
        size = min(_characters(row), 4 * max_length)
        census.rows, total_size, priority = census.rows + 1, total_size + size, size / (1 - chance.random())
        progress.advance(1)
        if len(kept) > sample_rows and priority <= kept[0][0]:
            continue
        try:
            samples = sampler.samples(row)
        except InvalidRow:
            samples = []
        for sample in samples:
            census.answer_ids.update(
                token for token, mask in zip(sample.input_ids, sample.loss_mask, strict=True) if mask
            )
        entry = priority, size, sum(len(sample.input_ids) for sample in samples)
        (heapq.heappushpop if len(kept) > sample_rows else heapq.heappush)(kept, entry)
    threshold = heapq.heappop(kept)[0] if len(kept) > sample_rows else 0.0
    stands_for = [(max(1.0, threshold / size), size, tokens) for _, size, tokens in kept]
    census.tokens = total_size * sum(n * tokens for n, _, tokens in stands_for) / sum(n * s for n, s, _ in stands_for)
    return census


def _characters(row: Conversation) -> int:
    if row.input_ids is not None:
        return 4 * len(row.input_ids)
    return len(str(row.messages)) + len(str(row.tools))
