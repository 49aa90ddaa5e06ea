"""SGLang's own /generate API, and the log that `--log-requests` writes as JSON or as text."""

import re
from itertools import pairwise
from typing import Any

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields
from hs_assets.conversations.formats.literals import ELIDED, from_repr
from hs_assets.conversations.formats.responses import NOT_LOGGED, TRUNCATED, Response, checked, unfinished_stream

FINISHED = re.compile(r"\bFinish: (?=obj=)")
KEPT_LENGTH = 2048  # level 2 keeps this much of a text or a list, half from each end
FIX = "start SGLang with --log-requests-level 3"


def is_response(body: Fields) -> bool:
    return isinstance(body.get("meta_info"), dict) and "finish_reason" in body["meta_info"]


def read_response(body: Fields) -> Response:
    if "text" not in body and "output_ids" not in body:
        raise InvalidRow(NOT_LOGGED, FIX)
    if is_event(body):
        raise unfinished_stream("finish_reason")
    generated = checked(body["meta_info"]).get("completion_tokens")
    ids = body.get("output_ids")
    if _is_shortened(ids) or (not ids and _is_shortened(body.get("text"))):
        raise InvalidRow(TRUNCATED, FIX)
    if isinstance(ids, list) and isinstance(generated, int) and generated > 0:
        if len(ids) < generated:
            raise InvalidRow(TRUNCATED, "it holds only the last piece of a stream")
        ids = ids[-generated:]  # some releases put the end of the prompt before them
    return Response([{"role": "assistant", "content": body.get("text")}], answer_ids=ids)


def is_event(event: Fields) -> bool:
    return is_response(event) and not event["meta_info"]["finish_reason"]


def join_events(events: list[Fields]) -> Fields:
    """Return the response that a stream adds up to. Its events hold either all the text so far, or only the newest."""
    events = [event for event in events if is_response(checked(event)) and not event.get("index")]
    if not events:
        raise unfinished_stream("first choice")
    texts = [str(event.get("text") or "") for event in events]
    is_cumulative = all(later.startswith(earlier) for earlier, later in pairwise(texts))
    ids = [token for event in events if isinstance(event.get("output_ids"), list) for token in event["output_ids"]]
    are_deltas = len(ids) == events[-1]["meta_info"].get("completion_tokens")
    return (
        events[-1] | ({} if is_cumulative else {"text": "".join(texts)}) | ({"output_ids": ids} if are_deltas else {})
    )


def to_request(request: Fields) -> Fields | None:
    """Return a /generate request under the names of OpenAI's Completions, or None for any other object."""
    text = request.get("text")
    if not isinstance(text, str | list) and "input_ids" not in request:  # the Responses API has options under `text`
        return None
    if _is_shortened(request.get("input_ids")) or (_is_shortened(text) and "input_ids" not in request):
        raise InvalidRow(TRUNCATED, FIX)
    return request | ({"prompt": text} if text and not _is_shortened(text) else {})


def finished_request(line: str) -> Fields | InvalidRow | None:
    """Return the record in a text log's line for a finished request, or None for any other line."""
    found = FINISHED.search(line, 0, 200)
    if not found:
        return None
    record = from_repr(f"Finish({line[found.end() :].strip()})")
    if not isinstance(record, dict) or not isinstance(record.get("obj"), dict):
        return InvalidRow(TRUNCATED, "the line cannot be parsed, so start SGLang with --log-requests-format json")
    return {"rid": record["obj"].get("rid")} | record


def _is_shortened(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) == KEPT_LENGTH + len(ELIDED) and value.startswith(ELIDED, KEPT_LENGTH // 2)
    return isinstance(value, list) and ELIDED in value
