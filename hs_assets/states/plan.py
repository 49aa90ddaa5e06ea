"""Decides which sequences the engine must run for a chunk, and which of their tokens are stored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hs_assets.tokens.chunks import StoredSample
from hs_assets.tokens.prefix_tree import ROOT, PrefixTree, answer_bounds, last_segments_of, mark_answers, path_to


@dataclass(frozen=True)
class TokenSequence:
    """Tokens that the engine runs. Their states serve every sample that is a prefix of them."""

    id: str  # of the first conversation that has exactly these tokens
    input_ids: np.ndarray
    last_segment: int


class CapturePlan:
    """A chunk's samples as a tree of segments, and the segments that have been captured so far."""

    def __init__(self, samples: Iterable[StoredSample]) -> None:
        tree = PrefixTree()
        self.index: list[dict[str, Any]] = []  # a row of the chunk's index for each sample
        for sample in samples:
            tree.add(sample.input_ids)
            labels = {"id": sample.id, "row": sample.row, "split": sample.split}
            counts = {"tokens": len(sample.input_ids), "answer_tokens": int(np.count_nonzero(sample.loss_mask))}
            self.index.append({**labels, **counts, "answers": answer_bounds(sample.loss_mask)})
        self._segments = tree.segments()
        self._parents = np.array([segment.parent for segment in self._segments], np.int32)
        for entry, segment in zip(self.index, last_segments_of(self._segments).tolist(), strict=True):
            entry["segment"] = segment
        self._captured: set[int] = set()
        self.shares_prefixes = len(self._segments) != len(self.index) or bool((self._parents != ROOT).any())

    def sequences(self) -> Iterator[TokenSequence]:
        """Yield the samples that are a prefix of no other. Those that share tokens follow each other."""
        has_children = set(self._parents.tolist())
        return (self._sequence(number) for number in range(len(self._segments)) if number not in has_children)

    def shorter_sequence(self, sequence: TokenSequence) -> TokenSequence | None:
        """Return the longest sample that is a prefix of the sequence, unless there is none or it has been captured."""
        for number in reversed(path_to(sequence.last_segment, self._parents)[:-1]):
            if self._segments[number].samples:
                return None if number in self._captured else self._sequence(number)
        return None

    def shared_length(self, first: TokenSequence, second: TokenSequence) -> int:
        """Return the number of tokens in the segments that two sequences share."""
        shared = set(path_to(first.last_segment, self._parents)) & set(path_to(second.last_segment, self._parents))
        return sum(map(self.length, shared))

    def new_segments(self, sequences: Iterable[TokenSequence]) -> list[list[int]]:
        """Return, for each sequence of a batch, the segments at its end that no sequence before it contains."""
        in_batch: set[int] = set()
        new = []
        for sequence in sequences:
            path = path_to(sequence.last_segment, self._parents)
            new.append([number for number in path if number not in self._captured and number not in in_batch])
            in_batch.update(path)
        return new

    def mark_captured(self, segments: Iterable[int]) -> None:
        self._captured.update(segments)

    def samples_ending_with(self, segments: Iterable[int]) -> list[dict[str, Any]]:
        """Return the rows of the index for the samples whose last segment is one of these."""
        return [self.index[sample] for number in segments for sample in self._segments[number].samples]

    def length(self, segment: int) -> int:
        return len(self._segments[segment].input_ids)

    def parent(self, segment: int) -> int:
        return self._segments[segment].parent

    def token_fields(self, segments: list[int]) -> dict[str, np.ndarray]:
        """Return what is stored beside the states of these segments. A shared segment has no single loss mask."""
        fields = {"input_ids": np.concatenate([self._segments[number].input_ids for number in segments])}
        if not self.shares_prefixes:
            fields["loss_mask"] = np.zeros_like(fields["input_ids"])
            start = 0
            for sample in self.samples_ending_with(segments):
                mark_answers(fields["loss_mask"][start:], sample["answers"])
                start += sample["tokens"]
        return fields

    def _sequence(self, last_segment: int) -> TokenSequence:
        pieces = [self._segments[number].input_ids for number in path_to(last_segment, self._parents)]
        first_sample = self._segments[last_segment].samples[0]
        return TokenSequence(self.index[first_sample]["id"], np.concatenate(pieces), last_segment)
