"""Arranges the samples of a chunk so that training computes and reads their shared history as seldom as it can."""

from collections import defaultdict

import numpy as np

from hs_assets.tokens.prefix_tree import SharedPrefixes

MAX_GROUP_SAMPLES = 32  # many conversations may open alike, and a long run of them would spoil the shuffle
GROUPS_AT_ONCE = 8  # how many groups an epoch mixes at any point, on average


def merge_prefixes(
    prefixes: SharedPrefixes, samples: np.ndarray, lengths: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return, for each of a chunk's `samples`, the sample in which its answers are trained.

    A draft is causal, so an answer has the same loss in any sample that starts with the same tokens. A sample therefore
    joins a longer one that it is a prefix of, if both have one weight and its answers end before the other's begin.
    Answers that overlap are trained once for each sample, and answers that touch would count as one.
    """
    numbers = samples.tolist()
    bounds = [prefixes.answer_bounds(sample) for sample in numbers]
    unmerged = defaultdict(list)  # indices into `samples`, by last segment and weight
    for index, sample in enumerate(numbers):
        unmerged[int(prefixes.last_segments[sample]), weights[index]].append(index)
    merged_into = samples.copy()
    for longer in np.argsort(-lengths, kind="stable").tolist():
        if merged_into[longer] != numbers[longer]:
            continue
        path = prefixes.path(numbers[longer])
        unmerged[path[-1], weights[longer]].remove(longer)
        first_answer = bounds[longer][0]
        for segment in reversed(path):
            candidates = unmerged.get((segment, weights[longer]), [])
            shorter = next((index for index in candidates if bounds[index][-1] < first_answer), None)
            if shorter is not None:
                candidates.remove(shorter)
                merged_into[shorter] = numbers[longer]
                first_answer = bounds[shorter][0]
    return merged_into


def group_branches(prefixes: SharedPrefixes, samples: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Return, for each of a chunk's `samples`, the first sample of its group.

    A group shares a prefix and a first prompt, as the answers of a conversation do when the template rewrites its
    history. `splits` holds the hash of each sample's first prompt.
    """
    firsts = samples.copy()
    groups: dict[tuple[int, float], list[int]] = defaultdict(list)
    for index, sample in enumerate(samples.tolist()):
        group = groups[prefixes.path(sample)[0], splits[index]]
        if len(group) == MAX_GROUP_SAMPLES:
            group.clear()
        group.append(sample)
        firsts[index] = group[0]
    return firsts


def shuffle_by_group(
    samples: np.ndarray, groups: np.ndarray, repeats: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Return the samples, repeated and shuffled, with those of a group close enough to find their history in a cache.

    Each group starts at a random point of the epoch, and is mixed there with a few others. So does each repeat of it.
    """
    count = repeats.sum()
    repeat_numbers = np.arange(count) - (np.cumsum(repeats) - repeats).repeat(repeats)
    keys = groups.repeat(repeats) * repeats.max() + repeat_numbers
    _, group_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    starts = random.random(len(sizes))
    spans = GROUPS_AT_ONCE * sizes / count
    positions = (starts[group_of] + random.random(count) * spans[group_of]) % 1
    return samples.repeat(repeats)[np.argsort(positions)]
