"""Which columns of a row hold the prompt and the answer. Where two could, the recipe must say."""

import json
import re
from collections.abc import Container
from typing import Any

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, name_of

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
LESSER_PROMPTS = {"user", "human", "input", "inputs", "request", "message", "q"}
LESSER_ANSWERS = {"gpt", "bot", "target", "targets", "a"}
WHOLE = {"output", "response", "completion"}  # a list in one of these is the answer, not a choice of answers
BESIDE_AN_ANSWER = {"answer_start", "aliases", "role", "type"}  # in an object whose text is the answer
KNOWN = {*IDS, *SYSTEMS, *MESSAGES, *CONTEXTS, *PROMPTS, *ANSWERS, *LESSER_PROMPTS, *LESSER_ANSWERS}

LIKE_AN_ANSWER = re.compile(r"answer|response|output|completion|reply|solution")
ABOUT_AN_ANSWER = re.compile(r"_(id|type|format|len|length|tokens|time|ms|count|model)$")


class AmbiguousColumns(InvalidRow):
    """A row whose columns the recipe has to name."""

    def __init__(self, reason: str, row: dict[Any, Any]) -> None:
        super().__init__(reason, ", ".join(map(str, row))[:300])
        self.row = row

    def advice(self) -> str:
        names = set(map(name_of, self.row))
        if names & {"role", "from", "speaker"} and names & {"content", "value", "text", "message"}:
            return "It holds one message in a row. Group each conversation into one row, with a `messages` list."
        if {"chosen", "rejected"} <= names and not names & PROMPTS:
            return "Its conversations are single texts. Split each into a `messages` list."
        return f"Name them beside its path, for example `{self.line_to_add()}`."

    def line_to_add(self) -> str:
        """A guess, in the recipe's syntax."""
        values = {str(key): decoded(value) for key, value in self.row.items()}
        for key, value in values.items():
            if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & {"role", "from"}:
                return f"columns: {{messages: {_quoted(key)}}}"
        texts = [key for key, value in values.items() if _is_wordy(value) and name_of(key) not in (*IDS, *SYSTEMS)]
        user = min(texts, key=lambda key: name_of(key) not in PROMPTS, default="...")
        others = [key for key in texts if key != user]
        assistant = min(others, key=lambda key: not LIKE_AN_ANSWER.search(name_of(key)), default="...")
        return f"columns: {{user: {_quoted(user)}, assistant: {_quoted(assistant)}}}"


def named(fields: Fields, column: str) -> Any:
    """The value of a column that the recipe names. Dots lead into nested objects."""
    value: Any = fields
    for step in [column] if name_of(column) in fields else column.split("."):
        value = decoded(value)
        value = fields_of(value).get(name_of(step)) if isinstance(value, dict) else None
    return value


def prompt_columns(fields: Fields, answered: bool) -> list[str]:
    """One name if the row is clear, none if it has no prompt, and several if it is ambiguous."""
    if "instruction" in fields and "input" in fields and "question" not in fields:
        return ["instruction"]  # Alpaca, whose copies often add the whole `prompt`
    if found := _distinct(fields, PROMPTS):
        return found
    if not answered:
        return _distinct(fields, ("input", "inputs"))
    found = _distinct(fields, LESSER_PROMPTS)
    return [*found, "text"] if found == ["user"] and "text" in fields else found or _distinct(fields, ["context"])


def answer_columns(fields: Fields) -> list[str]:
    found = _distinct(fields, ANSWERS) or _distinct(fields, LESSER_ANSWERS)
    return ["solution"] if sorted(found) == ["answer", "solution"] else found  # the working, not only its result


def may_hide_an_answer(fields: Fields) -> bool:
    return any(
        LIKE_AN_ANSWER.search(name) and not ABOUT_AN_ANSWER.search(name) and _is_wordy(value)
        for name, value in fields.items()
    )


def _distinct(fields: Fields, names: Container[str]) -> list[str]:
    found = [name for name in fields if name in names]
    return [name for name in found if name == found[0] or fields[name] != fields[found[0]]]


def _is_wordy(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and bool(re.search(r"[^\d\s.]", value)))


def _quoted(key: str) -> str:
    return key if re.fullmatch(r"[^\W\d][\w ]*|\.\.\.", key) else json.dumps(key[:80])
