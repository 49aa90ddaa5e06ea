"""The validation split, which training, the evaluation and the release gate share. Importing this loads no torch."""

import numpy as np

from hs_assets.registry.versions import DraftSpec
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Store
from hs_assets.training.replay import ReplayPlan
from hs_assets.utils.errors import UserError

SMALL_GROUP = 10  # up to this many conversations with the same first prompt stay on one side, whatever the share


class Split:
    """The numbers of a version's `training` and `validation` samples. Samples are numbered across all chunks."""

    def __init__(self, store: Store, inputs: DraftSpec, indexes: list[np.ndarray]) -> None:
        """`indexes` has an array for each chunk, with each sample's `row`, `split` and `answer_tokens`."""
        index = np.concatenate(indexes)
        chunk_of = np.arange(len(indexes)).repeat([len(part) for part in indexes])
        absent = []
        row_hashes = []
        for chunk, part in zip(inputs.chunks, indexes, strict=True):
            absent.append(np.isin(part["row"], chunk.absent))
            random = np.random.default_rng(int(fingerprint(chunk.digest), 16))
            row_hashes.append(random.random(chunk.rows)[part["row"]])
        # The target generates an answer's first token itself, so an answer of one token leaves nothing to draft.
        usable = np.flatnonzero(~np.concatenate(absent) & (index["answer_tokens"] > 1))
        splits = split_hashes(index["split"][usable], np.concatenate(row_hashes)[usable], inputs.validation_share)
        self.replay_plan = ReplayPlan(store, inputs, chunk_of, index["row"])
        held_out = self.replay_plan.exclude_seen(usable, validation_split(splits, inputs.validation_share), splits)
        self.training = usable[~held_out]
        self.validation = usable[held_out]


def split_hashes(prompt_hashes: np.ndarray, row_hashes: np.ndarray, share: float) -> np.ndarray:
    """Return the hash by which each sample is split. It is normally that of the conversation's first prompt.

    If more conversations share a first prompt than the validation split should hold, as with "Hi", they are split by
    their rows' hashes instead.
    """
    _, first_samples = np.unique(row_hashes, return_index=True)  # one sample of each conversation
    prompts, counts = np.unique(prompt_hashes[first_samples], return_counts=True)
    is_too_common = (counts > max(SMALL_GROUP, share * len(first_samples))) | (len(prompts) == 1)
    return np.where(np.isin(prompt_hashes, prompts[is_too_common]), row_hashes, prompt_hashes)


def validation_split(splits: np.ndarray, share: float) -> np.ndarray:
    """Return which samples are held out. However few there are, each side gets at least one conversation."""
    if len(np.unique(splits)) < 2:
        raise UserError(
            "A draft needs at least two conversations that have answers of two tokens or "
            "more: one to train on and one to measure with. Add rows, or raise the dataset's limit."
        )
    return ((splits < share) | (splits == splits.min())) & (splits < splits.max())
