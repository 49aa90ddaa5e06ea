"""The one validation split, which training, the evaluation and the gate share. Importing this loads no torch."""

import numpy as np

from hs_assets.registry.versions import DraftSpec
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Store
from hs_assets.training.replay import ReplayPlan
from hs_assets.utils.errors import UserError

CROWD = 10  # conversations


class Split:
    """The numbers of a version's `training` and `validation` samples. Samples are numbered across all chunks."""

    def __init__(self, store: Store, inputs: DraftSpec, indexes: list[np.ndarray]) -> None:
        """`indexes` holds, for each chunk, a record for each sample with its `row`, `split` and `answer_tokens`."""
        index = np.concatenate(indexes)
        chunk_of = np.arange(len(indexes)).repeat([len(part) for part in indexes])
        absent, row_hashes = [], []
        for chunk, part in zip(inputs.chunks, indexes, strict=True):
            absent.append(np.isin(part["row"], chunk.absent))
            random = np.random.default_rng(int(fingerprint(chunk.digest), 16))
            row_hashes.append(random.random(chunk.rows)[part["row"]])
        # The target itself generates an answer's first token, so a draft has nothing to do in an answer of one.
        usable = np.flatnonzero(~np.concatenate(absent) & (index["answer_tokens"] > 1))
        splits = part_crowds(index["split"][usable], np.concatenate(row_hashes)[usable], inputs.validation_share)
        self.replay_plan = ReplayPlan(store, inputs, chunk_of, index["row"])
        held_out = self.replay_plan.exclude_seen(usable, validation_split(splits, inputs.validation_share), splits)
        self.training, self.validation = usable[~held_out], usable[held_out]


def part_crowds(splits: np.ndarray, row_hashes: np.ndarray, share: float) -> np.ndarray:
    """Return the hashes to split by: those of the first user turns, unless too many conversations share one.

    Where more open alike than the whole split should hold, as with "Hi", each goes by its row's hash.
    """
    conversations = splits[np.unique(row_hashes, return_index=True)[1]]
    openings, counts = np.unique(conversations, return_counts=True)
    crowded = (counts > max(CROWD, share * len(conversations))) | (len(openings) == 1)
    return np.where(np.isin(splits, openings[crowded]), row_hashes, splits)


def validation_split(splits: np.ndarray, share: float) -> np.ndarray:
    """Return which samples are held out. However few there are, each side gets at least one conversation."""
    if len(np.unique(splits)) < 2:
        raise UserError(
            "A draft needs at least two conversations that have answers of two tokens or "
            "more: one to train on and one to measure with. Add rows, or raise the dataset's limit."
        )
    return ((splits < share) | (splits == splits.min())) & (splits < splits.max())
