"""Builds the draft that training starts from: a new one, or a warm start from a folder."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hs_assets.drafts.base import Draft
from hs_assets.drafts.checkpoint_io import from_export, load_draft, new_draft, with_window
from hs_assets.drafts.vocabulary import VOCABULARY_MAPS, VocabularyUpdate, choose_vocabulary, vocabulary_tensors
from hs_assets.recipe.draft import DraftSettings
from hs_assets.registry.warm_start import require_match
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import has_float8
from hs_assets.utils.errors import UserError

FLOAT8_HIDDEN_SIZE = 2048  # in a narrower draft, converting to float8 takes as long as it saves


def init_draft(
    target: TargetParts,
    settings: DraftSettings,
    layers: list[int],
    token_counts: Callable[[], np.ndarray],
    calibration_batch: Callable[[], Batch],
    device: torch.device,
    dtype: torch.dtype,
    folder: str | None = None,
    update_vocabulary: VocabularyUpdate | None = None,
    widens_attention: bool = True,
) -> Draft:
    """Return a new draft, or the one in `folder`, calibrated on the data.

    `token_counts` returns how often each token appears in the answers. A draft from a folder keeps its vocabulary,
    unless `update_vocabulary` is given. `widens_attention` is for `new_draft`.
    """
    torch.manual_seed(settings.seed)
    if folder:
        draft = load_draft(folder, target, settings)
        require_match(draft.method, draft.layers, draft.max_steps, settings, layers, folder)
        is_as_wide = draft.config.get("hidden_size") == target.embedding.shape[1]  # so it can take the target's rows
        if update_vocabulary and is_as_wide and len(draft.vocabulary) < len(target.embedding):
            vocabulary = update_vocabulary(draft.vocabulary, token_counts(), settings.vocab_size)
            draft = _with_vocabulary(draft, target, vocabulary)
        if settings.sliding_window is not None:
            draft = with_window(draft, target, settings.sliding_window)
        draft.to(device)
    else:
        if settings.method.full_vocabulary and not settings.vocab_size:
            vocabulary = torch.arange(len(target.embedding))
        else:
            vocabulary = choose_vocabulary(token_counts(), settings.vocab_size)
        with device:
            draft = new_draft(target, settings, layers, vocabulary, widens_attention).to(device)
    draft.calibrate(calibration_batch(), warm=bool(folder))
    if trains_in_float8(settings, target.embedding.shape[1], device, dtype):
        draft.train_in_float8()
    return draft


def trains_in_float8(settings: DraftSettings, hidden_size: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Return what `draft.float8` says, or else whether float8 is possible and faster. Raises UserError if it is not."""
    if settings.float8 is None:
        return hidden_size >= FLOAT8_HIDDEN_SIZE and has_float8(device, dtype)
    if settings.float8 and not has_float8(device, dtype):
        raise UserError(
            "draft.float8 needs an Ada, Hopper or later GPU, and a target that is not run in float32. "
            "Leave the key out."
        )
    return settings.float8


def _with_vocabulary(draft: Draft, target: TargetParts, vocabulary: Tensor) -> Draft:
    """Return the draft with another vocabulary. A new token gets the target's row of the LM head, and else zeros."""
    tensors = draft.export() | draft.extra_tensors
    tensors = {name: tensor for name, tensor in tensors.items() if name not in VOCABULARY_MAPS}
    is_old = torch.isin(vocabulary, draft.vocabulary)
    is_kept = torch.isin(draft.vocabulary, vocabulary)
    for name in draft.vocabulary_row_tensors:
        rows = tensors[name].new_zeros(len(vocabulary), tensors[name].shape[1])
        if name == "lm_head.weight":
            rows.copy_(target.head.weight[vocabulary] * target.head.scale)
        tensors[name] = rows.index_put_((is_old,), tensors[name][is_kept])
    tensors |= vocabulary_tensors(vocabulary, len(target.embedding))
    config = draft.config | {"draft_vocab_size": len(vocabulary)}
    return from_export(config, tensors, target, "the starting draft", draft.settings)
