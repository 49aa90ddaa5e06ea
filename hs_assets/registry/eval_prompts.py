"""The prompts that a draft is measured on."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, zip_longest
from typing import TypeVar

from hs_assets.conversations.conversation import Conversation, DropStats
from hs_assets.conversations.source import Source
from hs_assets.store import paths
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Record, Store
from hs_assets.utils.errors import UserError

KEY = "evaluation.prompts"
MAX_PROMPT_CHARACTERS = 32 << 20
MAX_LATER_CHARACTERS = 8 << 20  # the later turns of further rows are left out
NO_CATEGORY = "other"

T = TypeVar("T")


class Prompts(Record):
    """`evaluation.prompts` as it was last read."""

    signature: str
    digest: str
    rows: list[Conversation]  # each cut after its first user turn
    later: list[Conversation] | None = None  # those that go on, cut after a later one. None if they were not looked for


def pinned_prompts(source: Source, store: Store) -> Prompts | None:
    """Return the prompts as they were last read, if they have been."""
    return store.read(prompts_path(source), Prompts)


def pin_prompts(source: Source, store: Store) -> Prompts:
    """Record the source's prompts in the store and return them. The files are read only if they have changed."""
    source = replace(source, key=KEY)
    signature = source.signature()
    last = pinned_prompts(source, store)
    if last and last.signature == signature and last.later is not None:
        return last
    rows, later = _read_prompts(source)
    digest = fingerprint(_identities(rows + later))
    # A record without later turns keeps its digest when it gains them, so that nothing is evaluated again.
    if last and _identities(last.rows + (later if last.later is None else last.later)) == _identities(rows + later):
        digest = last.digest
    prompts = Prompts(signature=signature, digest=digest, rows=rows, later=later)
    store.replace(prompts_path(source), prompts)
    return prompts


def _read_prompts(source: Source) -> tuple[list[Conversation], list[Conversation]]:
    """Return the first and the later prompts. They are sorted, so that a sample is fair and ignores their order."""
    rows = []
    later = []
    characters = 0
    later_characters = 0
    for row in source.conversations(DropStats()):
        rows.append(first_prompt(row))
        characters += len(repr(rows[-1]))
        if characters > MAX_PROMPT_CHARACTERS:
            raise UserError(f"{KEY}: they are over 32 MiB. Keep fewer, as `prompts: {{path: ..., limit: 1000}}`.")
        if later_characters < MAX_LATER_CHARACTERS and (prompt := _later_prompt(row)):
            later.append(prompt)
            later_characters += len(repr(prompt))
    return sorted(rows, key=_sort_key), sorted(later, key=_sort_key)


def _sort_key(row: Conversation) -> tuple[str, str]:
    return row.key, row.category or ""


def _identities(rows: list[Conversation]) -> list[tuple[str, str | None]]:
    return [(row.key, row.category) for row in rows]


def _questions(row: Conversation) -> list[int]:
    """Return the positions of the row's user turns."""
    messages = enumerate(row.messages)
    return [position for position, message in messages if message["role"] == "user" and message["content"].strip()]


def _later_prompt(row: Conversation) -> Conversation | None:
    """Return the row up to its last user turn or, if it records no answer to the first, up to the second."""
    questions = _questions(row)
    if len(questions) < 2:
        return None
    last = questions[1] if questions[1] == questions[0] + 1 else questions[-1]
    return replace(row, messages=row.messages[: last + 1])


def first_prompt(row: Conversation) -> Conversation:
    """Return the row up to where its first answer would begin."""
    if row.input_ids is not None:
        mask = row.loss_mask or []
        end = mask.index(1) if 1 in mask else None
        return replace(row, input_ids=row.input_ids[:end], loss_mask=None)
    return replace(row, messages=row.messages[: _questions(row)[0] + 1])


def plain_prompt(text: str) -> Conversation:
    """Return a conversation of one user turn."""
    return Conversation(None, [{"role": "user", "content": text}])


def interleave_categories(rows: Iterable[Conversation]) -> Iterator[Conversation]:
    """Yield one row of each category after another, so that a few from the front cover them all."""
    groups: dict[str | None, list[Conversation]] = {}
    for row in rows:
        groups.setdefault(row.category, []).append(row)
    return interleave(groups.values())


def interleave(groups: Iterable[list[T]]) -> Iterator[T]:
    """Yield the first item of each group, then the second of each, and so on."""
    return filter(None, chain.from_iterable(zip_longest(*groups)))


def prompts_path(source: Source) -> str:
    """Return the store path of the record of a source's prompts."""
    return paths.prompts(fingerprint(source.place, source.settings.model_dump(exclude_defaults=True)))
