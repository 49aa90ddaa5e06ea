"""The validation split, which training, the evaluation and the release gate share. Importing this loads no torch."""

import numpy as np

from hs_assets.conversations.chunks import conversations_artifact, read_conversations
from hs_assets.conversations.samples import original_of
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
        is_common = _has_common_prompt(index["split"][usable], np.concatenate(row_hashes)[usable], inputs)
        if inputs.samples > 1:  # a conversation is then several rows, which must stay on one side
            for number in np.unique(chunk_of[usable[is_common]]):
                row_hashes[number] = _conversation_hashes(store, inputs.chunks[number].digest)[indexes[number]["row"]]
        splits = np.where(is_common, np.concatenate(row_hashes)[usable], index["split"][usable])
        self.replay_plan = ReplayPlan(store, inputs, chunk_of, index["row"])
        held_out = self.replay_plan.exclude_seen(usable, validation_split(splits, inputs.validation_share), splits)
        self.training = usable[~held_out]
        self.validation = usable[held_out]


def _has_common_prompt(prompt_hashes: np.ndarray, row_hashes: np.ndarray, inputs: DraftSpec) -> np.ndarray:
    """Return which samples are split by their conversation's hash, and not by that of its first prompt.

    That is so if more conversations share a first prompt than the validation split should hold, as with "Hi".
    """
    _, first_samples = np.unique(row_hashes, return_index=True)  # one sample of each row
    prompts, rows = np.unique(prompt_hashes[first_samples], return_counts=True)
    most_rows = max(SMALL_GROUP * inputs.samples, inputs.validation_share * len(first_samples))
    return np.isin(prompt_hashes, prompts[(rows > most_rows) | (len(prompts) == 1)])


def _conversation_hashes(store: Store, digest: str) -> np.ndarray:
    """Return a hash in [0, 1) for each row of a chunk. The rows that were made of one conversation have the same."""
    rows = read_conversations(conversations_artifact(store, digest))
    return np.array([int(original_of(row).key[:12], 16) / 2**48 for row in rows])


def validation_split(splits: np.ndarray, share: float) -> np.ndarray:
    """Return which samples are held out. However few there are, each side gets at least one conversation."""
    if len(np.unique(splits)) < 2:
        raise UserError(
            "A draft needs at least two conversations that have answers of two tokens or "
            "more: one to train on and one to measure with. Add rows, or raise the dataset's limit."
        )
    return ((splits < share) | (splits == splits.min())) & (splits < splits.max())
