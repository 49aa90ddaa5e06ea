"""vLLM's `RequestOutput`, and the lines that `--enable-log-requests` and `--enable-log-outputs` log of a request."""

import re
from collections.abc import Container
from itertools import count, takewhile
from typing import Any

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields
from hs_assets.conversations.formats.literals import STRING, from_repr
from hs_assets.conversations.formats.responses import NOT_LOGGED, TRUNCATED, Response, checked, first_object

START = re.compile(
    r"\b(?:Received request|Request|Generated response) (?P<id>\S+?)(?: \(streaming (?P<stream>delta|complete)\))?"
    r"(?: details)?: (?=(?:prompt|params|output|output_token_ids): )"
)
# Strings are matched whole, so that nothing inside one is taken for a field.
FIELD = re.compile(
    rf"\b(prompt|prompt_token_ids|output|output_token_ids|finish_reason): ({STRING}|[\[(][\d, ]*+[\])]|\w+)|{STRING}"
)
# At the level DEBUG, vLLM also prints the bodies of calls whose rendered prompts and answers it logs.
BODY = re.compile(r"\bRequest \S+ JSON body: |\[entrypoints/[\w/.]+:\d+\] ")
STAND_INS = ("[tool_calls: ", "<streaming_complete: ")  # what vLLM logs in place of an answer's text
MIN_CUT_LENGTH = 16


def is_response(body: Fields) -> bool:
    return {"text", "token_ids", "finish_reason"} <= first_object(body.get("outputs")).keys()


def read_response(body: Fields) -> Response:
    output = checked(body["outputs"][0])
    turn = {"role": "assistant", "content": output["text"]}
    return Response([turn], prompt_ids=body.get("prompt_token_ids"), answer_ids=output["token_ids"])


def parse_line(line: str) -> tuple[str, Fields] | None:
    """Return a request's id and what the line says of it, or None if the line is about no request."""
    start = START.search(line, 0, 400)
    if not start:
        return None
    fields = {name: _value(text) for name, text in FIELD.findall(line, start.end()) if name and text != "None"}
    if start["stream"] == "delta":  # deltas without text are not logged, so their ids do not add up to the answer
        fields = {name: value for name, value in fields.items() if name == "finish_reason"}
    elif fields.get("finish_reason") == "streaming_complete":  # the last delta has given the real one
        del fields["finish_reason"]
    return start["id"], fields


def prompt_id(answer_id: str, known: Container[str]) -> str:
    """Return the id under which an answer's prompt was logged. Two APIs number the prompts of a request."""
    if f"{answer_id}-0" in known and f"{answer_id}-1" not in known:  # of several, any could be the answer's
        return f"{answer_id}-0"
    rounds = takewhile(known.__contains__, (f"{answer_id}_{number}" for number in count()))
    return [answer_id, *rounds][-1]  # the Responses API prompts again after each of its own tools


def is_complete(fields: Fields) -> bool:
    return "output" in fields


def to_row(request_id: str, fields: Fields) -> Fields | InvalidRow:
    """Return what the lines of one request add up to, as a call to OpenAI's Completions. Either half may be missing."""
    for text, ids in (("prompt", "prompt_token_ids"), ("output", "output_token_ids")):
        if len(fields.get(text) or "") == len(fields.get(ids) or "") >= MIN_CUT_LENGTH:
            return InvalidRow(TRUNCATED, "start vLLM without --max-log-len")
    row: Fields = {"request_id": request_id, "timestamp": fields.get("timestamp")}
    if "prompt" in fields or "prompt_token_ids" in fields:
        row["request"] = {"prompt": fields.get("prompt"), "prompt_token_ids": fields.get("prompt_token_ids")}
    elif fields.get("output_token_ids") is None:
        return InvalidRow(NOT_LOGGED, "vLLM logs prompts only with VLLM_LOGGING_LEVEL=DEBUG")
    if is_complete(fields):
        if str(fields["output"]).startswith(STAND_INS) and "output_token_ids" not in fields:
            return InvalidRow(NOT_LOGGED, "vLLM logged a summary of the answer")
        choice = {"text": fields["output"], "token_ids": fields.get("output_token_ids")}
        choice["finish_reason"] = fields.get("finish_reason")
        row["response"] = {"object": "text_completion", "choices": [choice]}
    return row


def _value(text: str) -> Any:
    if text.startswith(("[", "(")):
        return [int(number) for number in re.findall(r"\d{1,18}", text)]
    return from_repr(text) if text[0] in "'\"" else text
