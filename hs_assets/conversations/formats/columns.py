"""Find the columns of a row that hold the prompt and the answer. Where two could, the recipe must name one."""

import re
from collections.abc import Callable, Container
from typing import Any

from hs_assets.conversations.columnar import plain_name
from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields, Row, decoded, fields_of, first_of, unflattened

UNKNOWN = "unknown columns"
AMBIGUOUS = "ambiguous columns"

IDS = ("conversation_id", "uuid", "id", "uid", "custom_id", "request_id", "question_id", "prompt_id", "task_id")
CATEGORIES = ("category", "domain", "subject", "topic", "task_type")
SYSTEMS = (
    *("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
    *("systemprompt", "sys_prompt"),
)
MESSAGES = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat", "turns", "contents", "data")
HISTORIES = (
    *("history", "chat_history", "conversation_history", "dialogue_history"),
    *("previous_messages", "prev_messages"),
)
CONTEXTS = ("input", "context", "passage", "contexts", "retrieved_contexts")  # added below the prompt
THOUGHTS = ("complex_cot", "cot", "chain_of_thought", "thought", "think", "model_reasoning", "deepseek_reasoning")
SECOND_OPTIONS = {"option_b", "option2", "option_2", "choice_b", "choice2", "choice_2", "opb"}
LABELS = ("kto_tag", "label")  # false in these marks an answer as undesirable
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
FALLBACK_ANSWERS = {"gpt", "bot", "target", "targets", "a", "chosen_response"}
LIST_IS_THE_ANSWER = {"output", "response", "completion"}  # elsewhere a list is a choice of answers
ANSWER_OBJECT_KEYS = {"answer_start", "aliases", "role"}  # beside the text of an answer
KNOWN = {*IDS, *SYSTEMS, *MESSAGES, *CONTEXTS, *PROMPTS, *ANSWERS, *FALLBACK_PROMPTS, *FALLBACK_ANSWERS}

ANSWER_LIKE_NAME = re.compile(r"answer|response|output|completion|reply|solution")
REFERENCE_NAME = re.compile(r"(expected|reference|gold|ground_truth)_answer")  # for grading, so no model wrote it
PHRASE = re.compile(r"[^\W\d]\W*\s\W*\w|\w[.?!]\Z|[^\x00-\u2e7f]")  # words, or a script that has no spaces
FIRST_OPTION = re.compile(r"\W{0,2}[aA] ?[).:]")
METADATA_SUFFIX = re.compile(r"_(id|type|format|len|length|tokens|time|ms|count|model)$")


class AmbiguousColumns(InvalidRow):
    """Raised for a row whose columns are unknown or ambiguous, so that the recipe has to name them."""

    advice: Callable[[], str]  # set by the detector. It returns a sentence that says how to make such rows usable.

    def __init__(self, reason: str, row: dict[Any, Any]) -> None:
        super().__init__(reason, ", ".join(map(str, row))[:300])


class UnreadColumn(AmbiguousColumns):
    """Raised for a row with a column that may belong to its prompt, and that reading the row would leave out."""

    def __init__(self, column: str, fix: str) -> None:
        InvalidRow.__init__(self, AMBIGUOUS, f"'{column}' would be left out of the prompt")
        self.advice = lambda: fix


def column_value(fields: Fields, column: str) -> Any:
    """Return the value of a column that the recipe names, or None. Dots in the name lead into nested objects."""
    if plain_name(column) in fields:
        return fields[plain_name(column)]
    value: Any = fields
    for step in column.split("."):
        value = decoded(value)
        value = fields_of(unflattened(value)).get(plain_name(step)) if isinstance(value, dict) else None
    return value


def has_column(row: Row, fields: Fields, column: str) -> bool:
    """Return whether the row has a column that the recipe names, even an empty one."""
    return column_value(fields, column) is not None or plain_name(column) in map(plain_name, row)


def named_or_usual(fields: Fields, named: str | None, usual: tuple[str, ...]) -> Any:
    """Return the value of the column that the recipe names or, if it names none, of the first usual one."""
    return column_value(fields, named) if named else first_of(fields, *usual)


def list_column(fields: Fields) -> str | None:
    """Return the column that holds a list of turns, if there is one."""
    for name in MESSAGES:
        if name not in fields or not isinstance(value := decoded(fields[name]), list | dict):
            continue
        is_vague = name in ("data", "contents")  # these hold turns only where nothing else could be the prompt
        if not is_vague or (isinstance(value, list) and not prompt_columns(fields, answered=False)):
            return name
    return None


def has_options(fields: Fields) -> bool:
    """Return whether the row is a multiple-choice question, whose prompt is incomplete without its options."""
    options = decoded(first_of(fields, "choices", "options"))
    listed = isinstance(options, list) and all(not isinstance(option, dict) or "label" in option for option in options)
    return (
        listed
        or (isinstance(options, dict) and "model" not in fields)
        or {"a", "b", "c"} <= fields.keys()
        or not SECOND_OPTIONS.isdisjoint(fields)
        or (isinstance(options, str) and bool(FIRST_OPTION.match(options)))
    )


def is_record(value: Any) -> bool:
    """Return whether the value is an object, or a list of objects, that is no part of a turn's content."""
    item = value[0] if isinstance(value, list) and value else value
    return isinstance(item, dict) and fields_of(item).keys().isdisjoint(("type", "text"))


def is_phrase(text: str) -> bool:
    """Return whether the text reads as words, unlike a name, a number or an id. Only its start is searched."""
    return bool(PHRASE.search(text[:1000]))


def prompt_columns(fields: Fields, answered: bool) -> list[str]:
    """Return the columns that may hold the prompt. More than one means that the row is ambiguous."""
    if "instruction" in fields and "input" in fields and "question" not in fields:
        return ["instruction"]  # Alpaca, whose copies often add the whole `prompt`
    is_exchange = {"user", "assistant"} <= fields.keys()  # an `instruction` beside them may be the system prompt
    if found := _distinct(fields, PROMPTS | {"user"} if is_exchange else PROMPTS):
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
    if not found and {"content", "reasoning_content"} <= fields.keys():
        return ["content"]
    return ["solution"] if sorted(found) == ["answer", "solution"] else found  # a solution shows the working


def may_hide_an_answer(fields: Fields) -> bool:
    """Return whether a column has a name that is not known, but sounds like that of an answer."""
    for name, value in fields.items():
        found = ANSWER_LIKE_NAME.search(name)
        if not found or METADATA_SUFFIX.search(name) or REFERENCE_NAME.fullmatch(name):
            continue
        # A number under `final_answer` is an answer like any other, and one under `response_code` is not.
        if _has_words(value) or (name.endswith(found[0]) and not isinstance(value, bool)):
            return True
    return False


def _distinct(fields: Fields, names: Container[str]) -> list[str]:
    """Return the row's columns among `names`, without those that only repeat the first."""
    found = [name for name in fields if name in names]
    return [name for name in found if name == found[0] or fields[name] != fields[found[0]]]


def _has_words(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and bool(re.search(r"[^\d\s.]", value)))
