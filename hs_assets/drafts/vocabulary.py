"""The reduced vocabulary that a draft's head scores."""

import numpy as np
import torch
from torch import Tensor

USUAL_SIZE = 32_000


def default_vocabulary_size(used: int) -> int:
    """A corpus too small to fill the usual size gets twice the tokens that it uses."""
    return min(USUAL_SIZE, -(-2 * used // 1024) * 1024)


def choose_vocabulary(counts: np.ndarray, size: int | None) -> Tensor:
    """Ascending ids of the most frequent answer tokens. Ties, and so the padding, go to the lowest ids."""
    size = size or default_vocabulary_size(int(np.count_nonzero(counts)))
    return torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[:size]))


def widened(ids: Tensor, counts: np.ndarray, size: int | None) -> Tensor:
    """`ids`, and then the most frequent answer tokens that they lack, as far as there is room."""
    counts = counts.astype(float)
    counts[ids.cpu().numpy()] = np.inf
    wanted = -(-int(np.count_nonzero(counts)) // 16) * 16
    return choose_vocabulary(counts, max(len(ids), min(size or USUAL_SIZE, wanted)))


def vocabulary_tensors(ids: Tensor, target_size: int) -> dict[str, Tensor]:
    """The maps that servers expect: `d2t` holds offsets, not ids. A full vocabulary has none."""
    if len(ids) == target_size:
        return {}
    kept = ids.new_zeros(target_size, dtype=torch.bool).index_fill(0, ids, True)
    return {"d2t": ids - torch.arange(len(ids), device=ids.device), "t2d": kept}


def vocabulary_of(tensors: dict[str, Tensor], target_size: int) -> Tensor:
    offsets = tensors["d2t"].cpu() if "d2t" in tensors else torch.zeros(target_size, dtype=torch.long, device="cpu")
    return offsets + torch.arange(len(offsets), device="cpu")
