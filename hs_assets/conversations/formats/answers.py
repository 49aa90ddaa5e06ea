"""Read a value in an answer column that is in no wire format: a message, text in a wrapper, or an answer in JSON."""

import json
import math
import re
from typing import Any

from hs_assets.conversations.columnar import columns_to_rows, plain_name
from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats import columns
from hs_assets.conversations.formats.envelopes import STRUCTURED, opened
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, first_of
from hs_assets.conversations.formats.messages import is_turn, is_turns, role_of
from hs_assets.conversations.formats.responses import (
    CUT_OFF,
    FAILED,
    FINISH_NAMES,
    NOT_LOGGED,
    TRUNCATED,
    UNKNOWN_RESPONSE,
    append_text,
    checked,
    first_object,
    object_of,
    objects_of,
    refuse_cut,
    refuse_failure,
    unfinished_stream,
)

# Keys that an API puts beside an answer, and that a model would hardly write.
API_KEYS = {"tool_calls", "function_call", "refusal", "additional_kwargs", "reasoning_content", *FINISH_NAMES}
API_KEYS |= {"usage_metadata", "usagemetadata", "response_metadata", "eval_count", "generated_text"}
API_KEYS |= {"tokens_predicted", "rawrequest"}
TEXT_KEYS = ("content", "text", "completion", "output_text", "generated_text", "generation", "response", "output")
TRANSPORT_KEY = re.compile(r"token_?count|_tokens$|content_?type|latency")
_KEY = r"""(?:\\?["']|\\x22)"""
ENVELOPE_START = re.compile(
    rf"""{_KEY}(?:choices|candidates){_KEY}: ?\[\s*\{{\s*{_KEY}(?:index|message|finish_reason|delta|content){_KEY}"""
    rf"""|{_KEY}object{_KEY}: ?{_KEY}(?:chat\.completion|response|text_completion)|{_KEY}(?:chatcmpl-|msg_0|resp_)\w"""
)
ERROR_TEXT = re.compile(
    r"Error code: [45]\d\d - |(?:litellm|openai|anthropic|httpx)\.[\w.]*(?:Error|Timeout): "
    r"|(?is:\s*<(?:!doctype )?html.{0,500}<title>[45]\d\d )|upstream connect error"
    r"|(?:[45]\d\d )?(?:Internal Server Error|Bad Gateway|Service Unavailable|Gateway Time-?out)\s*\Z"
)
ERROR_KEYS = {"error", "errors", "detail", "message"}
NO_BODY = re.compile(r"-|null|\{\}|(?:s3|gs)://\S+")  # what a logger writes in place of a body
BINARY_BODY = re.compile(r"H4sI[\w+/]{16}|\x1f|[^\x00]{0,20}\x00")  # gzip, also in base64, or audio
TURN_START = re.compile(rf"{_KEY}role{_KEY}: ?{_KEY}(?:system|user|assistant|model){_KEY}")


def turns_in(answer: Any, is_structured: bool, is_logged: bool) -> list[Any] | None:
    """Return the turns that the value wraps, or None if the value is itself the answer.

    A text that holds JSON is what the model wrote, unless the JSON has an API's keys, or the prompt was structured too.
    """
    if is_logged and isinstance(answer, str) and ERROR_TEXT.match(answer):
        raise InvalidRow(FAILED)
    if isinstance(answer, str) and not STRUCTURED.match(answer):
        return None
    value = opened(answer)
    if isinstance(value, str):
        refuse_broken_envelope(value, is_logged)
        return None
    is_text = isinstance(answer, str)
    if isinstance(value, list):
        if (is_logged or not is_text) and (turn := _turn_of_pieces(value)):
            return [turn]
        if is_turns(value):
            turns = value[:1] if is_logged and all(map(_is_choice, value)) else value
            return turns if is_structured or not is_text else None
        if is_logged and is_text and not answer.lstrip().startswith(("[", '"')):
            raise InvalidRow(UNKNOWN_RESPONSE, "a stream of events that no known API sends")
        if not first_object(value).keys() & {"finish_reason", "generated_text"} and not _has_message(value):
            return None
        value = value[0]  # a list of choices
    if not isinstance(value, dict):
        return None
    fields = fields_of(value)
    has_api_keys = not API_KEYS.isdisjoint(map(plain_name, value)) or _has_usage(fields)
    if is_text and not is_structured and not ((has_api_keys or _has_parts(fields)) and _is_answer(value)):
        return None
    is_sent = is_logged and (not is_text or _is_http(fields))  # as opposed to JSON that the model may have written
    if is_logged or not is_text:
        _refuse_error(fields, is_text)
    if is_sent and len(fields) == 1 and isinstance(text := first_of(fields, *TEXT_KEYS), str):
        return turns_in(text, is_structured, is_logged) or [{"role": "assistant", "content": text}]
    if wrapped := _turns_in_object(value, fields, has_api_keys):
        return wrapped
    if _has_usage(fields) or (is_sent and (has_api_keys or _is_http(fields) or any(map(TRANSPORT_KEY.search, fields)))):
        return _turns_in_wrapper(fields)
    return turns_in(fields["body"], is_structured, is_logged) if "body" in fields and not is_text else None


def refuse_broken_envelope(text: str, is_logged: bool) -> None:
    """Raise InvalidRow for text that starts like a request or a response, but cannot be parsed."""
    head = text[:1000]
    if STRUCTURED.match(head) and (ENVELOPE_START.search(head) or (is_logged and TURN_START.search(head))):
        raise InvalidRow(TRUNCATED, "it starts like a request or a response, but cannot be parsed")


def refuse_other_body(answer: Any, asks_for_json: bool) -> None:
    """Raise InvalidRow if what an API sent back in no known format cannot be what the model wrote."""
    if isinstance(answer, str) and BINARY_BODY.match(answer):
        raise InvalidRow(UNKNOWN_RESPONSE, "it is compressed or binary")
    if asks_for_json:
        return
    if isinstance(answer, str) and NO_BODY.fullmatch(answer):
        raise InvalidRow(NOT_LOGGED, "the response has no body")
    value = opened(answer)
    body = first_object(value) or value
    if not isinstance(body, dict):
        return
    if body.keys() & ERROR_KEYS and body.keys() <= {*ERROR_KEYS, "code", "type", "request_id"}:
        raise InvalidRow(FAILED)
    if not isinstance(answer, str) and body.keys().isdisjoint(("text", "value", "content")):
        raise InvalidRow(UNKNOWN_RESPONSE, ", ".join(map(str, body))[:80])


def single_answer(answer: Any, column: str) -> Any:
    """Return the answer as text or as a list of content parts. An answer that is itself a structure becomes JSON."""
    if plain_name(column) in ("answers", "responses") and (candidates := _candidates(answer)) is not None:
        return candidates[0] if candidates else None
    if isinstance(answer, dict) and _is_wrapper(answer):
        answer = first_of(fields_of(answer), "text", "value", "content") or answer
    if isinstance(answer, list) and answer:
        if all(isinstance(part, dict) and "type" in part for part in answer):
            return answer
        is_choice = len(answer) == 1 or plain_name(column) not in columns.LIST_IS_THE_ANSWER
        if is_choice and all(isinstance(text, str) for text in answer):
            return answer[0]  # any one of them is right
    if answer and isinstance(answer, list | dict):
        return json.dumps(answer, ensure_ascii=False, default=str)
    return answer


def _is_wrapper(answer: Fields) -> bool:
    """Return whether an object only wraps the text of an answer, and is not itself the answer."""
    is_typed = "type" in answer and (len(answer) == 2 or str(answer["type"]).endswith("text"))
    return len(answer) == 1 or is_typed or bool(answer.keys() & columns.ANSWER_OBJECT_KEYS)


def _candidates(answers: Any) -> list[str] | None:
    """Return the texts in a list of answers with notes on each, the best rated first. Else return None."""
    if isinstance(answers, str):  # a CSV cell
        answers = decoded(answers) or answers
        if isinstance(answers, list) and all(isinstance(text, str) for text in answers):
            return answers
    is_table = isinstance(answers, dict) and isinstance(answers.get("text"), list)
    items = columns_to_rows(answers) if is_table else answers
    if not isinstance(items, list) or not all(isinstance(item, dict) and "type" not in item for item in items):
        return None
    texts = [first_of(item, "text", "answer", "response") for item in sorted(items, key=_rank)]
    return texts if all(isinstance(text, str) for text in texts) else None


def _rank(answer: Fields) -> float:
    rank, score = answer.get("rank"), first_of(answer, "score", "pm_score", "rating", "reward")
    if isinstance(rank, int | float):
        return rank
    return -score if isinstance(score, int | float) else math.inf


def _turn_of_pieces(items: list[Any]) -> Fields | None:
    """Return the turn that a list of tool calls, of content parts or of Ollama's chunks adds up to, or None."""
    if not items or not all(isinstance(item, dict) for item in items):
        return None
    if all(isinstance(item.get("function"), dict) and "arguments" in item["function"] for item in items):
        return {"role": "assistant", "tool_calls": items}
    if all(item.get("type") in ("text", "output_text", "thinking", "tool_use") for item in items):
        is_parts = all(item.keys() & {"text", "thinking", "input"} for item in items)
        return {"role": "assistant", "content": items} if is_parts else None
    if not all("done" in item and "model" in item for item in items):
        return None
    if not checked(items[-1])["done"]:
        raise unfinished_stream("last chunk")
    turn: Fields = {"role": "assistant", "tool_calls": []}
    for item in items:
        message = object_of(item.get("message")) or {"content": item.get("response"), "thinking": item.get("thinking")}
        append_text(turn, "content", message.get("content"))
        append_text(turn, "thinking", message.get("thinking"))
        turn["tool_calls"] += objects_of(message.get("tool_calls"))
    return turn


def is_said_by_model(value: Any) -> bool:
    """Return whether the value is an assistant's message, or a list of turns that starts with one."""
    return _is_answer(first_object(value) or value)


def _turns_in_object(value: Fields, fields: Fields, has_api_keys: bool) -> list[Any] | None:
    choice = first_object(value.get("choices"))
    if "text" in choice and "label" not in choice:
        return [{"role": "assistant", "content": choice["text"]}]
    turns = next((fields[name] for name in ("output", "messages") if is_turns(fields.get(name))), None)
    turns = turns or next(([turn] for turn in (value, fields.get("message")) if _is_answer(turn)), None)
    if turns or has_api_keys:
        refuse_cut(fields)
        if isinstance(fields.get("details"), dict):
            refuse_cut(fields_of(fields["details"]))
        if fields.get("status") == "incomplete" or fields.get("done") is False:
            raise InvalidRow(CUT_OFF, "it is marked as incomplete")
    if turns:
        return turns
    if has_api_keys:
        text = first_of(fields, *TEXT_KEYS)
        if isinstance(text, str | list) or fields.keys() & {"tool_calls", "function_call"}:
            return [value | {"role": "assistant", "content": text}]
    return None


def _turns_in_wrapper(fields: Fields) -> list[Any]:
    """Return the turns in one of the values of an object that is clearly no answer itself, or raise InvalidRow."""
    for name, value in fields.items():
        inner = opened(value)
        is_body = name in TEXT_KEYS or name.endswith(("body", "json", "data", "result", "results"))
        if is_body and isinstance(inner, dict | list) and (turns := turns_in(inner, True, is_logged=True)):
            return turns
        if is_body and isinstance(inner, str):
            refuse_broken_envelope(inner, is_logged=True)
    if _is_http(fields) and "body" not in fields:
        raise InvalidRow(NOT_LOGGED, "the response has no body")
    raise InvalidRow(UNKNOWN_RESPONSE, ", ".join(fields)[:80])


def _is_answer(value: Any) -> bool:
    """Return whether the value is an assistant's message, and not a record that happens to have a role or a type."""
    if not is_turn(value) or role_of(value) != "assistant":
        return False
    return bool(value.keys() & {"content", "parts", "value", "text", "kwargs", "data", "arguments", *API_KEYS})


def _is_choice(turn: Any) -> bool:
    """Return whether the turn is a whole answer, and not an item or a channel of one."""
    return _is_answer(turn) and turn.keys().isdisjoint(("type", "channel"))


def _has_message(choices: list[Any]) -> bool:
    return is_turn(first_object(choices).get("message"))


def _has_parts(fields: Fields) -> bool:
    return bool(first_object(first_of(fields, "content", "parts")).keys() & {"type", "text"})


def _has_usage(fields: Fields) -> bool:
    usage = fields.get("usage")
    return isinstance(usage, dict) and any("token" in str(key).lower() for key in usage)


def _is_http(fields: Fields) -> bool:
    has_status = str(first_of(fields, "status", "status_code", "statuscode")).isdecimal()
    is_headers = "content_type" in fields and bool(fields.keys() & {"date", "server", "content_length", "x_request_id"})
    return is_headers or fields.keys() == {"headers"} or (has_status and ("headers" in fields or len(fields) == 1))


def _refuse_error(fields: Fields, is_text: bool) -> None:
    """Raise InvalidRow for an API's error. Other JSON text may be an answer about an error."""
    if not is_text or _is_http(fields):
        refuse_failure(fields)
    elif fields.get("object") == "error" or (
        isinstance(fields.get("error"), dict) and fields.keys() <= {"error", "type", "request_id"}
    ):
        raise InvalidRow(FAILED)
