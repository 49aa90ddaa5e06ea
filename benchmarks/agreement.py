"""How often a draft agrees with the target's first choice, from every token of stored answers.

It needs no generation, which suits comparing many trainings. The product scores the target's own answers instead.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from hs_assets.drafts.base import Draft
from hs_assets.evaluation.acceptance import accepted_lengths
from hs_assets.states.shards import Batch
from hs_assets.target.weights import Head
from hs_assets.utils.device import upload
from hs_assets.utils.progress import Progress

ROWS_AT_ONCE = 1024  # of full-vocabulary logits


@torch.no_grad()
def predict(draft: Draft, head: Head, batches: Iterable[Batch], progress: Progress) -> dict[str, Any]:
    """`per_position[k]` is the share of chains whose steps 0 to k were all the target's first choice.

    The target chooses from its whole vocabulary, so a token that the draft lacks is a miss.
    """
    accepted, started = [], []
    for batch in batches:
        proposals = draft.propose(batch)
        runs = accepted_lengths(proposals, first_choices(head, batch, proposals.label_rows))
        accepted.append((runs[:, None] > np.arange(proposals.valid.shape[1])).sum(0))
        started.append(proposals.valid.sum(0))
        progress.advance(len(batch.input_ids))
    shares = np.sum(accepted, 0) / np.sum(started, 0).clip(1)
    return {"length": 1 + float(shares.sum()), "per_position": shares.tolist()}


def first_choices(head: Head, batch: Batch, rows: np.ndarray) -> np.ndarray:
    """[tokens]: the token that the target would choose after each of these rows, and -1 after the others."""
    rows, choices = np.unique(rows), np.full(len(batch.input_ids), -1)
    blocks = upload(rows, batch.states.device).split(ROWS_AT_ONCE)
    choices[rows] = torch.cat([head(batch.states[block, -1]).argmax(-1) for block in blocks]).cpu().numpy()
    return choices
