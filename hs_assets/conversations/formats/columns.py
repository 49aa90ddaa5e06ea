"""Find the columns of a row that hold the prompt and the answer. Where two could, the recipe must name one."""

import json
import re
from collections.abc import Container
from typing import Any

from hs_assets.conversations.columnar import plain_name
from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of

UNKNOWN = "unknown columns"
AMBIGUOUS = "ambiguous columns"

IDS = ("conversation_id", "uuid", "id", "uid", "custom_id", "request_id", "question_id", "prompt_id", "task_id")
CATEGORIES = ("category", "domain", "subject", "topic", "task_type")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
MESSAGES = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat", "turns", "contents", "data")
HISTORIES = ("history", "chat_history", "conversation_history", "dialogue_history", "previous_messages")
CONTEXTS = ("input", "context", "passage")  # added below the prompt
PROMPTS = {
    *("instruction", "instructions", "prompt", "prompts", "question", "questions", "query", "problem"),
    *("user_prompt", "user_message", "user_input", "user_query", "input_text", "prompt_text", "question_text"),
}
ANSWERS = {
    *("output", "outputs", "response", "responses", "completion", "answer", "answers", "reply", "assistant"),
    *("solution", "canonical_solution", "chosen", "preferred_output", "generation", "output_text", "answer_text"),
    *("assistant_response", "assistant_message", "assistant_reply", "model_response", "response_text", "target_text"),
}
# These often mean something else, so they count only where the row has none of the above.
FALLBACK_PROMPTS = {"user", "human", "input", "inputs", "request", "message", "q"}
FALLBACK_ANSWERS = {"gpt", "bot", "target", "targets", "a"}
LIST_IS_THE_ANSWER = {"output", "response", "completion"}  # elsewhere a list is a choice of answers
ANSWER_OBJECT_KEYS = {"answer_start", "aliases", "role", "type"}  # beside the text of an answer
KNOWN = {*IDS, *SYSTEMS, *MESSAGES, *CONTEXTS, *PROMPTS, *ANSWERS, *FALLBACK_PROMPTS, *FALLBACK_ANSWERS}

ANSWER_LIKE_NAME = re.compile(r"answer|response|output|completion|reply|solution")
METADATA_SUFFIX = re.compile(r"_(id|type|format|len|length|tokens|time|ms|count|model)$")


class AmbiguousColumns(InvalidRow):
    """Raised for a row whose columns are unknown or ambiguous, so that the recipe has to name them."""

    def __init__(self, reason: str, row: dict[Any, Any]) -> None:
        super().__init__(reason, ", ".join(map(str, row))[:300])
        self.row = row

    def advice(self) -> str:
        """Return a sentence that says how to make rows like this one usable."""
        names = set(map(plain_name, self.row))
        if names & {"role", "from", "speaker"} and names & {"content", "value", "text", "message"}:
            return "It holds one message in a row. Group each conversation into one row, with a `messages` list."
        if {"chosen", "rejected"} <= names and not names & PROMPTS:
            return "Its conversations are single texts. Split each into a `messages` list."
        return f"Name them beside its path, for example `{self._guess_columns()}`."

    def _guess_columns(self) -> str:
        """Return a guess at the `columns` key, in the recipe's syntax."""
        values = {str(key): decoded(value) for key, value in self.row.items()}
        for key, value in values.items():
            if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & {"role", "from"}:
                return f"columns: {{messages: {_quoted(key)}}}"
        texts = [key for key, value in values.items() if _has_words(value) and plain_name(key) not in (*IDS, *SYSTEMS)]
        user = min(texts, key=lambda key: plain_name(key) not in PROMPTS, default="...")
        others = [key for key in texts if key != user]
        assistant = min(others, key=lambda key: not ANSWER_LIKE_NAME.search(plain_name(key)), default="...")
        return f"columns: {{user: {_quoted(user)}, assistant: {_quoted(assistant)}}}"


def column_value(fields: Fields, column: str) -> Any:
    """Return the value of a column that the recipe names, or None. Dots in the name lead into nested objects."""
    value: Any = fields
    steps = [column] if plain_name(column) in fields else column.split(".")
    for step in steps:
        value = decoded(value)
        value = fields_of(value).get(plain_name(step)) if isinstance(value, dict) else None
    return value


def prompt_columns(fields: Fields, answered: bool) -> list[str]:
    """Return the columns that may hold the prompt. More than one means that the row is ambiguous."""
    if "instruction" in fields and "input" in fields and "question" not in fields:
        return ["instruction"]  # Alpaca, whose copies often add the whole `prompt`
    if found := _distinct(fields, PROMPTS):
        return found
    if not answered:
        return _distinct(fields, ("input", "inputs"))
    found = _distinct(fields, FALLBACK_PROMPTS)
    if found == ["user"] and "text" in fields:  # `user` may be the name of the text's author
        return ["user", "text"]
    return found or _distinct(fields, ["context"])


def answer_columns(fields: Fields) -> list[str]:
    """Return the columns that may hold the answer. More than one means that the row is ambiguous."""
    found = _distinct(fields, ANSWERS) or _distinct(fields, FALLBACK_ANSWERS)
    return ["solution"] if sorted(found) == ["answer", "solution"] else found  # a solution shows the working


def may_hide_an_answer(fields: Fields) -> bool:
    """Return whether a column of text has a name that is not known, but sounds like that of an answer."""
    return any(
        ANSWER_LIKE_NAME.search(name) and not METADATA_SUFFIX.search(name) and _has_words(value)
        for name, value in fields.items()
    )


def _distinct(fields: Fields, names: Container[str]) -> list[str]:
    """Return the row's columns among `names`, without those that only repeat the first."""
    found = [name for name in fields if name in names]
    return [name for name in found if name == found[0] or fields[name] != fields[found[0]]]


def _has_words(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and bool(re.search(r"[^\d\s.]", value)))


def _quoted(key: str) -> str:
    return key if re.fullmatch(r"[^\W\d][\w ]*|\.\.\.", key) else json.dumps(key[:80])
