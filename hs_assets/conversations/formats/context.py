"""Find the columns whose text belongs below a row's prompt, such as Alpaca's `input` or a question's article."""

import re
from typing import Any

from hs_assets.conversations.formats import columns
from hs_assets.conversations.formats.fields import Fields

# These may also hold an answer, a label or the whole example, so they count only after a look at the row.
SOURCES = ("inputs", "article", "document", "documents", "schema", "text")
NO_CONTEXT = re.compile(r"\s*(?:nan|NaN|NULL|\\N|(?i:<no ?input>))\s*")  # as tables and Alpaca write an empty cell
COMPARED = 60  # a copy is recognised by this many characters
MAX_END_MARKER = 20


def context_columns(fields: Fields, prompt_column: str, answer_column: str | None) -> list[str]:
    """Return the columns that hold the context of the row's prompt, in the order in which they follow it."""
    names = [name for name in columns.CONTEXTS if name in fields]
    if answer_column:
        names += [name for name in SOURCES if name in fields and _is_source(fields, name, prompt_column, answer_column)]
    return [name for name in names if name not in (prompt_column, answer_column) and not _is_empty(fields[name])]


def _is_source(fields: Fields, name: str, prompt_column: str, answer_column: str) -> bool:
    """Return whether the column holds words that are no copy of the prompt, of the answer or of both."""
    if name == "text" and (prompt_column != "instruction" or "input" in fields):
        return False
    value = fields[name]
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        return False
    text = "\n".join(texts).strip()
    prompt = str(fields.get(prompt_column)).strip()
    answer = str(fields.get(answer_column)).strip()
    if prompt[:COMPARED] in text or text in prompt or text == answer:
        return False
    is_example = len(answer) > COMPARED and answer[-COMPARED:] in text[-COMPARED - MAX_END_MARKER :]
    return not (name == "text" and is_example) and bool(columns.PHRASE.search(text[:1000]))


def _is_empty(value: Any) -> bool:
    return isinstance(value, str) and bool(NO_CONTEXT.fullmatch(value))
