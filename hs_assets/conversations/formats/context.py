"""Find the columns whose text belongs below a row's prompt, such as Alpaca's `input` or a question's article."""

import re
from typing import Any

from hs_assets.conversations.formats import columns
from hs_assets.conversations.formats.fields import Fields

# These may also hold an answer, a label or the whole example, so their value decides whether they are context.
SOURCES = ("inputs", "article", "document", "documents", "schema", "text")
NO_CONTEXT = re.compile(r"\s*(?:nan|NaN|NULL|\\N|(?i:<no ?input>))\s*")  # as tables and Alpaca write an empty cell
COMPARED_CHARACTERS = 60  # of a prompt or an answer, to tell whether another column repeats it
MAX_END_MARKER = 20  # the characters that may follow the answer in a whole example, such as `</s>`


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
    if prompt[:COMPARED_CHARACTERS] in text or text in prompt or text == answer:
        return False
    if name == "text" and _ends_with_answer(text, answer):  # it holds the whole example
        return False
    return columns.is_phrase(text)


def _ends_with_answer(text: str, answer: str) -> bool:
    """Return whether the text ends as the answer does. A short answer does not count, since it may match by chance."""
    ending = text[-COMPARED_CHARACTERS - MAX_END_MARKER :]
    return len(answer) > COMPARED_CHARACTERS and answer[-COMPARED_CHARACTERS:] in ending


def _is_empty(value: Any) -> bool:
    return isinstance(value, str) and bool(NO_CONTEXT.fullmatch(value))
