"""The prompts that a draft is measured on, as tokens: those of the validation split, or `evaluation.prompts`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from hs_assets.conversations.chunks import conversations_artifact, is_tombstone, read_conversations
from hs_assets.conversations.conversation import Conversation, InvalidRow
from hs_assets.conversations.synthesized import opening_of
from hs_assets.registry.eval_prompts import NO_CATEGORY, first_prompt, interleave_categories
from hs_assets.registry.refresh import rows_seen_by
from hs_assets.registry.versions import DraftSpec
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.specs import tokens_artifact
from hs_assets.store.store import Store
from hs_assets.tokens.chunks import StoredSample, read_samples
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.training.online import INDEX, read_index
from hs_assets.training.split import Split
from hs_assets.utils.errors import UserError

SPARE = 2  # times as many rows are read as are wanted, because some repeat a prompt or are too long

Row = tuple[str, int]  # a chunk's digest, and a row's number there
Turns = dict[Row, tuple[str, list[np.ndarray]]]  # by row: its id, and the tokens before each of its answers


@dataclass(frozen=True)
class Prompt:
    """A prompt as token ids, with where it came from."""

    ids: list[int]
    category: str  # for a held-out row, its dataset's name
    row_id: str = ""  # for messages
    row: Row | None = None  # of a held-out row


def given_prompts(rows: Iterable[Conversation], tokenizer: ChatTokenizer, longest: int, count: int) -> list[Prompt]:
    """Return up to `count` of `evaluation.prompts` that pass the template and have at most `longest` tokens."""
    return list(islice((prompt for prompt in encoded_prompts(rows, tokenizer) if len(prompt.ids) <= longest), count))


def encoded_prompts(rows: Iterable[Conversation], tokenizer: ChatTokenizer) -> Iterator[Prompt]:
    """Yield those of `evaluation.prompts` that pass the template, from each category in turn."""
    for row in interleave_categories(rows):
        if ids := _encode(row, tokenizer):
            yield Prompt(ids, row.category or NO_CATEGORY, row.id)


def held_out_prompts(
    store: Store, inputs: DraftSpec, tokenizer: ChatTokenizer, longest: int, count: int, drafts: Iterable[Artifact] = ()
) -> dict[str, list[Prompt]]:
    """Return, by dataset, up to `count` distinct prompts of at most `longest` tokens from the validation split.

    Each is a held-out conversation up to one of its answers. Rows that any of `drafts` was trained on are left out.
    The order is that of a hash, so the first few are nearly the same from night to night.
    """
    left_out = inputs.left_out_digests
    inputs = inputs.leaving_out(())  # an adapted draft is measured on all the data, and not only on the part it used
    tokens = {chunk.digest: tokens_artifact(store, inputs.tokens, chunk.digest) for chunk in inputs.chunks}
    tokenized = all(store.each(Artifact.committed, tokens.values()))  # `evaluate` may come before any run
    if tokenized:
        indexes = store.each(read_index, [tokens[chunk.digest] for chunk in inputs.chunks])
    else:
        indexes = [
            _conversation_index(_stored_rows(store, inputs, chunk.digest), chunk.digest in left_out)
            for chunk in inputs.chunks
        ]
    datasets = _validation_rows(Split(store, inputs, indexes), inputs, drafts)
    found = {}
    for dataset, held_out in sorted(datasets.items()):
        rows = sorted(held_out, key=fingerprint)[: SPARE * count]
        turns_by_row = _stored_turns(tokens, rows) if tokenized else _first_prompts(store, inputs, rows, tokenizer)
        found[dataset] = list(islice(_distinct(dataset, rows, turns_by_row, longest), count))
    return found


def _validation_rows(split: Split, inputs: DraftSpec, drafts: Iterable[Artifact]) -> dict[str, set[Row]]:
    """Return the validation split's rows by dataset, without those that the drafts have seen, unless that is all."""
    plan = split.replay_plan
    samples = split.validation
    for draft in drafts:  # one that was trained under another validation_share may have seen some
        unseen = samples[~plan.rows_in(rows_seen_by(draft))[samples]]
        samples = unseen if len(unseen) else samples
    datasets = defaultdict(set)
    for sample in samples.tolist():
        chunk = inputs.chunks[plan.chunk_of[sample]]
        datasets[chunk.dataset].add((chunk.digest, int(plan.rows[sample])))
    return datasets


def _distinct(dataset: str, rows: list[Row], turns_by_row: Turns, longest: int) -> Iterator[Prompt]:
    """Yield a prompt for each row: the turn that its hash picks, or the next that fits and that no row had."""
    taken = set()
    for row in rows:
        row_id, turns = turns_by_row[row]
        first = int(fingerprint(row, "turn"), 16) % len(turns)
        for turn in turns[first:] + turns[:first]:
            if 0 < len(turn) <= longest and turn.tobytes() not in taken:
                taken.add(turn.tobytes())
                yield Prompt(turn.tolist(), dataset, row_id, row)
                break


def _stored_turns(tokens: Mapping[str, Artifact], rows: list[Row]) -> Turns:
    """Return every turn of these rows, from their stored tokens."""
    wanted = set(rows)
    turns_by_row: Turns = {}
    for digest in {digest for digest, _ in rows}:
        for sample in read_samples(tokens[digest]):
            if (digest, sample.row) in wanted:
                _, turns = turns_by_row.setdefault((digest, sample.row), (sample.id, []))
                turns += _before_answers(sample)
    return turns_by_row


def _before_answers(sample: StoredSample) -> list[np.ndarray]:
    """Return the tokens before each answer. A sample that is trained from its start gives its first half."""
    ids = sample.input_ids.copy()  # a view would keep its whole batch in memory
    starts = np.flatnonzero(np.diff(sample.loss_mask > 0, prepend=False) & (sample.loss_mask > 0))
    return [ids[: start if start > 1 else len(ids) // 2] for start in starts]


def _first_prompts(store: Store, inputs: DraftSpec, rows: list[Row], tokenizer: ChatTokenizer) -> Turns:
    """Return the first turn of each of these rows, for a version whose tokens are not stored yet."""
    wanted = set(rows)
    turns_by_row: Turns = {}
    for digest in {digest for digest, _ in rows}:
        for number, row in enumerate(read_conversations(_stored_rows(store, inputs, digest))):
            if (digest, number) in wanted:
                turns_by_row[digest, number] = row.id, [np.array(_encode(first_prompt(row), tokenizer), np.int32)]
    return turns_by_row


def _stored_rows(store: Store, inputs: DraftSpec, digest: str) -> Artifact:
    """Return a chunk's answers if they are stored, since only they hold synthesized prompts, or else the chunk."""
    if inputs.tokens.answers:
        answers = Artifact(store, paths.chunk("answers", inputs.tokens.answers, digest))
        if answers.committed():
            return answers
    return conversations_artifact(store, digest)


def _conversation_index(conversations: Artifact, is_left_out: bool) -> np.ndarray:
    """Return a chunk's index as if each row were one sample with an answer of two tokens.

    Placeholders are skipped in a chunk that an adaptation leaves out, since no run will write their prompts.
    """
    records = []
    for number, row in enumerate(read_conversations(conversations)):
        if opening_of(row) is None:
            if not is_tombstone(row):
                records.append((number, row.split, 0, 2))
        elif not is_left_out:
            raise UserError(
                "The target has not written the synthesized prompts yet. Run the recipe with `--until answers` "
                "first, or set evaluation.prompts."
            )
    return np.array(records, INDEX)


def _encode(row: Conversation, tokenizer: ChatTokenizer) -> list[int]:
    """Return the tokens of a prompt, or none if the template refuses it."""
    with suppress(InvalidRow):
        return tokenizer.prompt_ids(row.messages, row.tools) if row.input_ids is None else row.input_ids
    return []
