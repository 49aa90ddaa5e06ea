"""Finds the prefixes that a chunk's samples share, so that their states are captured, stored and read once.

The samples are cut into segments, which form a tree. A sample is the path from a root to the segment that it ends with.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

MIN_SHARED_TOKENS = 64  # before a branch. Fewer are repeated in each branch, since they are not worth another read
ROOT = -1  # the parent of a segment that starts a sample
ANSWER_BOUNDS = pa.list_(pa.int32())  # the type of a column of `answer_bounds`


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens that the same samples contain."""

    parent: int
    input_ids: np.ndarray
    samples: list[int]  # the numbers of the samples that end with it


@dataclass(slots=True)
class _Node:
    input_ids: np.ndarray
    first_sample: int  # that contains it
    longest: int  # the length of the longest sample that contains it
    samples: list[int] = field(default_factory=list)  # that end with it
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their first token

    def split(self, length: int) -> None:
        """Keep the first `length` tokens, and move the others to a new child."""
        rest = _Node(self.input_ids[length:], self.first_sample, self.longest, self.samples, self.children)
        self.input_ids = self.input_ids[:length]
        self.samples = []
        self.children = {int(rest.input_ids[0]): rest}


class PrefixTree:
    """A radix tree of samples, numbered in the order in which they are added. It holds a shared token once."""

    def __init__(self) -> None:
        self._root = _Node(np.empty(0, np.int32), 0, 0)
        self._count = 0

    def add(self, input_ids: np.ndarray) -> None:
        """Add the next sample."""
        node = self._root
        rest = input_ids
        while len(rest):
            token = int(rest[0])
            if token not in node.children:  # a view would keep the sample's whole row group in memory
                node.children[token] = _Node(rest.astype(np.int32), self._count, 0)
            node = node.children[token]
            shared = common_prefix_length(node.input_ids, rest)
            if shared < len(node.input_ids):
                node.split(shared)
            node.longest = max(node.longest, len(input_ids))
            rest = rest[shared:]
        node.samples.append(self._count)
        self._count += 1

    def segments(self) -> list[Segment]:
        """Return the segments, depth first. If nothing is shared, segment n is sample n.

        A segment ends wherever a sample does, so that removing a sample never has to cut one. The longest branch comes
        first, so that most of a sample's segments follow each other.
        """
        segments: list[Segment] = []
        roots = _next_segments(self._root)
        roots.sort(key=lambda pair: pair[0].first_sample)
        stack = [(ROOT, pair) for pair in reversed(roots)]
        while stack:
            parent, (node, input_ids) = stack.pop()
            children = sorted(_next_segments(node), key=lambda pair: pair[0].longest)
            stack += [(len(segments), pair) for pair in children]
            segments.append(Segment(parent, input_ids, node.samples))
        return segments


def _next_segments(start: _Node) -> list[tuple[_Node, np.ndarray]]:
    """Return the last node and the tokens of each segment that follows a node."""
    found = []
    stack = [(child, child.input_ids) for child in start.children.values()]
    while stack:
        node, input_ids = stack.pop()
        if node.samples or len(input_ids) >= MIN_SHARED_TOKENS:
            found.append((node, input_ids))
        else:
            stack += [(child, np.concatenate([input_ids, child.input_ids])) for child in node.children.values()]
    return found


def common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return how many leading tokens two samples have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def answer_bounds(loss_mask: np.ndarray) -> np.ndarray:
    """Return where each run of trained tokens starts and ends, as [start, end, start, end, ...]."""
    return np.flatnonzero(np.diff(loss_mask != 0, prepend=False, append=False)).astype(np.int32)


def mark_answers(loss_mask: np.ndarray, bounds: np.ndarray) -> None:
    """Set the mask within these `answer_bounds`."""
    for start, end in bounds.reshape(-1, 2).tolist():
        loss_mask[start:end] = 1


def last_segments_of(segments: list[Segment]) -> np.ndarray:
    """Return the number of the segment that each sample ends with."""
    last_segments = np.empty(sum(len(segment.samples) for segment in segments), np.int32)
    for number, segment in enumerate(segments):
        last_segments[segment.samples] = number
    return last_segments


def path_to(segment: int, parents: np.ndarray) -> list[int]:
    """Return the segments from a root to this one."""
    path = []
    while segment != ROOT:
        path.append(segment)
        segment = int(parents[segment])
    return path[::-1]


@dataclass(frozen=True)
class SharedPrefixes:
    """How the samples of a chunk are made of segments, without their tokens."""

    parents: np.ndarray  # [segments]. A parent comes before its children
    last_segments: np.ndarray  # [samples]
    answers: pa.ListArray  # [samples]: `answer_bounds`

    def path(self, sample: int) -> list[int]:
        """Return a sample's segments, in order."""
        return path_to(int(self.last_segments[sample]), self.parents)

    def answer_bounds(self, sample: int) -> np.ndarray:
        return self.answers[sample].values.to_numpy()

    @cached_property
    def before_branch(self) -> np.ndarray:
        """Whether each segment is in several samples of which none is a prefix of another."""
        leaves = [0] * len(self.parents)
        for segment, parent in reversed(list(enumerate(self.parents.tolist()))):
            if parent != ROOT:
                leaves[parent] += leaves[segment] or 1
        return np.array(leaves) > 1


def find_shared_prefixes(samples: Iterable[tuple[np.ndarray, np.ndarray]]) -> SharedPrefixes:
    """Return how these samples, each a pair of token ids and a loss mask, are made of segments."""
    tree = PrefixTree()
    answers = []
    for input_ids, loss_mask in samples:
        tree.add(input_ids)
        answers.append(answer_bounds(loss_mask))
    segments = tree.segments()
    parents = np.array([segment.parent for segment in segments], np.int32)
    return SharedPrefixes(parents, last_segments_of(segments), pa.array(answers, ANSWER_BOUNDS))
