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
NO_CATEGORY = "other"

T = TypeVar("T")


class Prompts(Record):
    """`evaluation.prompts` as it was last read, each row cut after its first user turn."""

    signature: str
    digest: str
    rows: list[Conversation]


def pinned_prompts(source: Source, store: Store) -> Prompts | None:
    """Return the prompts as they were last read, if they have been."""
    return store.read(prompts_path(source), Prompts)


def pin_prompts(source: Source, store: Store) -> Prompts:
    """Record the source's prompts in the store and return them. The files are read only if they have changed."""
    source = replace(source, key=KEY)
    signature = source.signature()
    last = pinned_prompts(source, store)
    if last and last.signature == signature:
        return last
    rows = _read_prompts(source)
    rows.sort(key=lambda row: (row.key, row.category or ""))  # so a sample of them is fair, and ignores their order
    prompts = Prompts(signature=signature, digest=fingerprint([(row.key, row.category) for row in rows]), rows=rows)
    store.replace(prompts_path(source), prompts)
    return prompts


def _read_prompts(source: Source) -> list[Conversation]:
    rows = []
    characters = 0
    for row in map(first_prompt, source.conversations(DropStats())):
        rows.append(row)
        characters += len(repr(row))
        if characters > MAX_PROMPT_CHARACTERS:
            raise UserError(f"{KEY}: they are over 32 MiB. Keep fewer, as `prompts: {{path: ..., limit: 1000}}`.")
    return rows


def first_prompt(row: Conversation) -> Conversation:
    """Return the row up to where its first answer would begin."""
    if row.input_ids is not None:
        mask = row.loss_mask or []
        end = mask.index(1) if 1 in mask else None
        return replace(row, input_ids=row.input_ids[:end], loss_mask=None)
    is_question = [message["role"] == "user" and bool(message["content"].strip()) for message in row.messages]
    first = is_question.index(True)
    return replace(row, messages=row.messages[: first + 1])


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
