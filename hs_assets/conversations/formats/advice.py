"""Say how to make rows usable whose columns are unknown or ambiguous. A `columns` key is tried before it is named."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from hs_assets.conversations.columnar import plain_name
from hs_assets.conversations.conversation import Conversation, InvalidRow, has_answer
from hs_assets.conversations.formats import columns
from hs_assets.conversations.formats.fields import decoded, fields_of
from hs_assets.conversations.formats.messages import is_turn
from hs_assets.conversations.formats.nesting import nodes_of
from hs_assets.recipe.data import Columns

Convert = Callable[[Columns, Any], Conversation]

LABEL_NAME = re.compile(r"(^|_)(id|uuid|rid|event|type|kind|status|level|model|url|path|date|time|timestamp)$")
PROMPT_LIKE_NAME = re.compile(r"prompt|question|query|problem|instruction|input|ask")
VERDICT_NAME = re.compile(r"winner(_model_a)?|better_response_id|overall_preference")
MAX_GUESSES = 4  # for each of the two columns


def advise(rows: list[dict[Any, Any]], convert: Convert) -> str:
    """Return a sentence that says what to do with rows like these."""
    names = set(map(plain_name, rows[0]))
    if names & {"role", "from", "speaker"} and names & {"content", "value", "text", "message"}:
        return "It holds one message in a row. Group each conversation into one row, with a `messages` list."
    if {"chosen", "rejected"} <= names and not names & columns.PROMPTS:
        return "Its conversations are single texts. Split each into a `messages` list."
    if any(map(VERDICT_NAME.fullmatch, names)):
        return "It compares two answers. Put the better one in a column `chosen`, or name the columns under `columns`."
    for guess in _guesses(rows):
        if 2 * sum(_works(guess, row, convert) for row in rows) > len(rows):
            named = ", ".join(f"{role}: {_quoted(column)}" for role, column in guess.items())
            fields = fields_of(rows[0])
            lost = [name for name in columns.CONTEXTS if columns.is_record(fields.get(name)) and name not in named]
            lost += ["choices"] if columns.has_options(fields) else []
            note = f" The prompt will then lack its {lost[0]}." if lost else ""
            return f"Name them beside its path, for example `columns: {{{named}}}`.{note}"
    return (
        "No choice of them that was tried gives a conversation. If they hold one, name its `messages`, or its `user` "
        "and `assistant`, under `columns` beside its path."
    )


def _guesses(rows: list[dict[Any, Any]]) -> Iterator[dict[str, str]]:
    """Yield values for the `columns` key, the likeliest first."""
    row = rows[0]
    values = {str(key): decoded(value) for key, value in row.items()}
    for node in nodes_of(row, fields_of(row))[1:]:
        values |= {".".join((*node.path, name)): decoded(value) for name, value in node.fields.items()}
    values = {name: value for name, value in values.items() if "reject" not in name.lower()}
    for name, value in values.items():
        if isinstance(value, list) and value and is_turn(value[0]):
            yield {"messages": name}
    if {"instruction", "user", "assistant"} <= values.keys():
        yield {"system": "instruction", "user": "user", "assistant": "assistant"}
    texts = [name for name, value in values.items() if isinstance(value, str | int | float) and _may_be_a_turn(name)]
    phrases = [name for name in texts if _is_phrase(name, rows)]
    prompts = [name for name in texts if name in phrases or PROMPT_LIKE_NAME.search(name.lower())]
    prompts.sort(key=lambda name: (plain_name(name) not in columns.PROMPTS, not PROMPT_LIKE_NAME.search(name.lower())))
    answers = [name for name in texts if isinstance(values[name], str) or columns.ANSWER_LIKE_NAME.search(name.lower())]
    answers.sort(key=lambda name: (not columns.ANSWER_LIKE_NAME.search(name.lower()), name not in phrases))
    answers.sort(key=lambda name: plain_name(name) != "chosen")
    for user in prompts[:MAX_GUESSES]:
        yield from ({"user": user, "assistant": name} for name in answers[:MAX_GUESSES] if name != user)
    yield from ({"user": user} for user in prompts[:MAX_GUESSES])


def _may_be_a_turn(name: str) -> bool:
    plain = plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])|\.", "_", name))
    is_label = LABEL_NAME.search(plain) or columns.METADATA_SUFFIX.search(plain)
    return not is_label and plain not in (*columns.IDS, *columns.SYSTEMS, *columns.CATEGORIES)


def _is_phrase(name: str, rows: list[dict[Any, Any]]) -> bool:
    values = (columns.column_value(fields_of(row), name) for row in rows)
    return any(isinstance(value, str) and columns.is_phrase(value) for value in values)


def _works(guess: dict[str, str], row: Any, convert: Convert) -> bool:
    try:
        conversation = convert(Columns(**guess), row)
    except (InvalidRow, ValueError):  # a column's name may be one that a recipe cannot hold
        return False
    return "assistant" not in guess or any(map(has_answer, conversation.messages))


def _quoted(key: str) -> str:
    return key if re.fullmatch(r"[^\W\d][\w .]*", key) else json.dumps(key[:80])
