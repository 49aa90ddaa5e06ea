"""Chooses the reduced vocabulary that a draft's LM head scores, and converts it to and from the servers' maps."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

DEFAULT_SIZE = 32_000
VOCABULARY_MAPS = ("d2t", "t2d")  # the tensors that map the draft's ids to the target's, and back
KEEP_BONUS = 1.5  # added to the count of a token that the draft has, so that a token seen once does not replace it

# Returns a warm start's new vocabulary, from its present one, the tokens' counts and the recipe's `vocab_size`.
VocabularyUpdate = Callable[[Tensor, np.ndarray, int | None], Tensor]


def default_vocabulary_size(used: int) -> int:
    """Return the default size for data with `used` distinct tokens: twice that, rounded up, and at most 32,000."""
    return min(DEFAULT_SIZE, math.ceil(2 * used / 1024) * 1024)


def choose_vocabulary(counts: np.ndarray, size: int | None) -> Tensor:
    """Return the ids of the most frequent answer tokens, ascending. The lowest ids win ties, and so fill spare room."""
    size = size or default_vocabulary_size(int(np.count_nonzero(counts)))
    most_frequent = np.argsort(-counts, kind="stable")[:size]
    return torch.from_numpy(np.sort(most_frequent))


def reselect_vocabulary(ids: Tensor, counts: np.ndarray, size: int | None) -> Tensor:
    """Return `ids` with the rarest replaced by more frequent answer tokens.

    The size grows only if the answers' distinct tokens outnumber it, since a server must restart for another size.
    """
    used = int(np.count_nonzero(counts))
    wanted = (size or default_vocabulary_size(used)) if used > len(ids) else 0
    scores = counts.astype(float)
    scores[ids.cpu().numpy()] += KEEP_BONUS
    return choose_vocabulary(scores, max(len(ids), wanted))


def extend_vocabulary(ids: Tensor, counts: np.ndarray, size: int | None) -> Tensor:
    """Return `ids` plus the most frequent answer tokens that they lack, up to `size` in all."""
    counts = counts.astype(float)
    counts[ids.cpu().numpy()] = np.inf
    needed = math.ceil(np.count_nonzero(counts) / 16) * 16
    return choose_vocabulary(counts, max(len(ids), min(size or DEFAULT_SIZE, needed)))


def vocabulary_tensors(ids: Tensor, target_size: int) -> dict[str, Tensor]:
    """Return the maps that servers expect, or none for a full vocabulary. `d2t` holds offsets, not ids."""
    if len(ids) == target_size:
        return {}
    kept = ids.new_zeros(target_size, dtype=torch.bool).index_fill(0, ids, True)
    return {"d2t": ids - torch.arange(len(ids), device=ids.device), "t2d": kept}


def vocabulary_of(tensors: dict[str, Tensor], target_size: int) -> Tensor:
    """Return the target's id of each token in the vocabulary of an exported draft."""
    offsets = tensors["d2t"].cpu() if "d2t" in tensors else torch.zeros(target_size, dtype=torch.long, device="cpu")
    return offsets + torch.arange(len(offsets), device="cpu")
