"""Refuse a row that has a prompt or context column beside its list of turns, unless the column only repeats them."""

from typing import Any

from hs_assets.conversations.conversation import Message
from hs_assets.conversations.formats import columns, context
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, first_of
from hs_assets.conversations.formats.messages import CONTENT, is_turns, role_of

# Beside turns, `input` and `inputs` are checked as prompts, and `text` is the rendered conversation.
CONTEXTS = tuple(name for name in (*columns.CONTEXTS, *context.SOURCES) if name not in ("input", "inputs", "text"))
NAMES = {*columns.PROMPTS, *CONTEXTS, "input", "inputs", "preamble"}  # a row that has none of these needs no check


def refuse_spare_prompt(fields: Fields, list_column: str, messages: list[Message], named: set[str]) -> None:
    """Raise UnreadColumn if a prompt or context that the recipe does not name has words that the messages lack."""
    if NAMES.isdisjoint(fields):
        return
    for name in (*columns.prompt_columns(fields, answered=False), "preamble", *CONTEXTS):
        value = fields.get(name)
        if value is None or name in named or not _is_left_out(name, value, list_column, messages):
            continue
        fix = f"To read only the turns, set `columns: {{messages: {list_column}}}` beside its path."
        if isinstance(value, str) and not is_turns(value) and messages[0]["role"] != "system":
            fix += f" If '{name}' is the system prompt, set `columns: {{messages: {list_column}, system: {name}}}`."
        raise columns.UnreadColumn(name, f"{fix} Otherwise add its text to the turns.")


def _is_left_out(name: str, value: Any, list_column: str, messages: list[Message]) -> bool:
    """Return whether the turns lack any text of a prompt column, or every text of a context column."""
    if name in CONTEXTS:  # a prompt often quotes only some of the documents
        texts = context.texts_beside_turns(name, value, list_column)
        return bool(texts) and not _is_any_quoted(texts, messages)
    return not all(_is_repeated(text, messages) for text in _texts(value) if columns.is_phrase(text))


def _texts(value: Any) -> list[str]:
    """Return the texts in a column that holds one, a list of them or a list of turns. Answers are left out."""
    value = decoded(value) if is_turns(value) else value
    items = value if isinstance(value, list) else [value]
    turns = [item for item in items if isinstance(item, dict) and role_of(item) in ("system", "user")]
    return [
        text for text in (*items, *(first_of(fields_of(turn), *CONTENT) for turn in turns)) if isinstance(text, str)
    ]


def _is_repeated(text: str, messages: list[Message]) -> bool:
    """Return whether the text is part of the turns, or is the first user turn within a template."""
    if _is_any_quoted([text], messages):
        return True
    asked = next(turn["content"] for turn in messages if turn["role"] == "user" and turn["content"].strip())
    return _folded(asked) in _folded(text)


def _is_any_quoted(texts: list[str], messages: list[Message]) -> bool:
    """Return whether one of the texts is part of the turns, whatever its spacing and letter case."""
    if any(text in message["content"] for text in texts for message in messages):  # most copies are exact
        return True
    turns = _folded("".join(message["content"] for message in messages))
    return any(_folded(text) in turns for text in texts)


def _folded(text: str) -> str:
    """Return the text in lower case and without spaces, since cleaning a dataset's turns often changes those."""
    return "".join(text.casefold().split())
