"""The draft that training starts from."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hs_assets.drafts.base import Draft
from hs_assets.drafts.checkpoint_io import METHODS, from_export, load_draft, new_draft
from hs_assets.drafts.vocabulary import choose_vocabulary, extend_vocabulary, vocabulary_tensors
from hs_assets.recipe.draft import DraftSettings
from hs_assets.registry.warm_start import require_match
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import has_float8
from hs_assets.utils.errors import UserError


def starting_draft(
    target: TargetParts,
    settings: DraftSettings,
    layers: list[int],
    counts: Callable[[], np.ndarray],
    sample: Callable[[], Batch],
    device: torch.device,
    dtype: torch.dtype,
    folder: str | None = None,
    widen: bool = False,
) -> Draft:
    """A new draft, or the one in `folder` with its vocabulary. `widen` adds the data's tokens while there is room.

    `counts` says how often each token appears in the answers, and `sample` gives a batch of the data.
    """
    torch.manual_seed(settings.seed)
    whole = METHODS[settings.type].full_vocabulary and not settings.vocab_size
    if folder:
        draft = load_draft(folder, target, settings)
        require_match(draft.method, draft.layers, draft.max_steps, settings, layers, folder)
        if widen and len(draft.vocabulary) < len(target.embedding):
            draft = _with_vocabulary(draft, target, extend_vocabulary(draft.vocabulary, counts(), settings.vocab_size))
        draft.to(device)
    else:
        vocabulary = torch.arange(len(target.embedding)) if whole else choose_vocabulary(counts(), settings.vocab_size)
        with device:
            draft = new_draft(target, settings, layers, vocabulary).to(device)
    draft.calibrate(sample(), warm=bool(folder))
    if settings.float8 and not (has_float8(device, dtype) and all(n % 16 == 0 for n in _sizes(draft))):
        raise UserError(
            "draft.float8 needs an Ada, Hopper or later GPU, a target that is not run in float32, and sizes that are "
            "multiples of 16, draft.vocab_size among them. Leave the key out."
        )
    return draft


def _sizes(draft: Draft) -> list[int]:
    return [n for parameter in draft.parameters() for n in parameter.shape if n > 1]


def _with_vocabulary(draft: Draft, target: TargetParts, vocabulary: Tensor) -> Draft:
    """A new token's row of the head is the target's, and its other rows are zero."""
    tensors, kept = draft.export() | draft.extra_tensors, torch.isin(vocabulary, draft.vocabulary)
    for name in (name for name in tensors if name.endswith(("lm_head.weight", "markov_w2.weight"))):
        rows = tensors[name].new_zeros(len(vocabulary), tensors[name].shape[1])
        if name.endswith("lm_head.weight"):
            rows.copy_(target.head.weight[vocabulary] * target.head.scale)
        tensors[name] = rows.index_put_((kept,), tensors[name])
    tensors = {name: tensor for name, tensor in tensors.items() if name not in ("d2t", "t2d")}
    tensors |= vocabulary_tensors(vocabulary, len(target.embedding))
    config = draft.config | {"draft_vocab_size": len(vocabulary)}
    return from_export(config, tensors, target, "the starting draft", draft.settings)
