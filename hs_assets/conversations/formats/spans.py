"""Tell the spans of a trace that are calls to a model from those of tools, chains and other steps."""

import re
from typing import Any

from hs_assets.conversations.formats import columns
from hs_assets.conversations.formats.fields import Fields
from hs_assets.conversations.formats.nesting import Node
from hs_assets.conversations.formats.responses import first_object

MODEL_KINDS = {"generation", "llm", "chat", "chat_model", "completion", "text_completion", "generate_content"}
MODEL_KINDS |= {"acompletion", "response", "generation_create", "generation_update"}
OTHER_KINDS = {
    *("span", "event", "tool", "function", "chain", "agent", "workflow", "task", "handoff", "custom", "prompt"),
    *("retriever", "retrieval", "reranker", "rerank", "parser", "guardrail", "evaluator", "eval", "score"),
    *("embedding", "embeddings", "execute_tool", "invoke_agent", "create_agent", "invoke_workflow"),
    *("span_create", "span_update", "trace_create", "event_create", "score_create"),
}
KIND_NAMES = ("run_type", "span_type", "spantype", "span_kind", "spankind", "observation_type")
# In these objects, a key that could mean anything elsewhere names the kind of the span.
KIND_HOLDERS = {"span": "kind", "operation": "name", "span_data": "type", "span_attributes": "type"}
KIND_HOLDERS |= {"observation": "type"}
SPAN_IDS = {"span_id", "spanid", "trace_id", "traceid", "parent_run_id", "parentobservationid", "parent_observation_id"}
START_TIMES = {"starttime", "start_time", "started_at"}
OTHER_ROUTE = re.compile(
    r"/(embeddings|models|health|metrics|ping|version|moderations|rerank|score|count_tokens|(de)?tokenize"
    r"|images/(generations|edits|variations)|audio/(speech|transcriptions|translations))/?(\?.*)?$"
)
OTHER_CALL_TYPE = re.compile(r"a?(embedding|moderation|image_generation|image_edit|speech|transcription|rerank)")
PAYLOADS = {"input", "inputs", "output", "outputs"}
LOG_LEVELS = {"level", "levelname", "severity", "severitytext", "severity_text"}
MARKS = {*KIND_NAMES, "type", "kind", "call_type"}
TURN_NAMES = {*columns.ANSWERS, *columns.PROMPTS, "input", "inputs"}  # JSON under these is what was said


def kind_of(nodes: list[Node]) -> str | None:
    """Return the kind of span that the row says it is, or None if it says nothing."""
    for node in nodes:
        fields = node.fields
        is_content = node.read_response or not TURN_NAMES.isdisjoint(node.path)
        if is_content if node.parent else MARKS.isdisjoint(fields):
            continue
        is_traced = not SPAN_IDS.isdisjoint(fields) or ("name" in fields and not START_TIMES.isdisjoint(fields))
        has_payload = not PAYLOADS.isdisjoint(fields)
        names = [KIND_HOLDERS[node.name]] if node.name in KIND_HOLDERS else []
        if is_traced or has_payload or node.parent or "attributes" in fields:
            names += KIND_NAMES
        call_type = str(fields.get("call_type"))
        if OTHER_CALL_TYPE.fullmatch(call_type):
            return call_type
        if call_type.endswith("completion"):
            names.append("call_type")
        for name in ("type", "kind"):  # a dataset may have such a column, but then it is rarely in capitals
            value = str(fields.get(name))
            if is_traced or (has_payload and value.isupper()) or value.endswith(("-create", "-update")):
                names.append(name)
        for name in names:
            if kind := named_kind(fields.get(name)):
                return kind
    return None


def named_kind(value: Any) -> str | None:
    """Return the kind of span that the value names, or None."""
    kind = str(value).strip('"').lower().replace("-", "_")
    return kind if kind in MODEL_KINDS or kind in OTHER_KINDS else None


def is_other_request(sources: list[Fields]) -> bool:
    """Return whether these objects say that a request was for something other than an answer, such as embeddings."""
    routes = (fields.get(name) for fields in sources for name in ("path", "url", "endpoint", "route", "uri"))
    is_listing = any(fields.get("object") == "list" for fields in sources)
    return is_listing or any(isinstance(route, str) and OTHER_ROUTE.search(route[-200:]) for route in routes)


def is_other_body(fields: Fields) -> bool:
    """Return whether the object is a request for speech, or a response with moderation results or images."""
    is_speech = {"model", "input", "voice"} <= fields.keys()
    is_moderation = "flagged" in first_object(fields.get("results"))
    return is_speech or is_moderation or not first_object(fields.get("data")).keys().isdisjoint(("url", "b64_json"))


def is_telemetry(fields: Fields) -> bool:
    """Return whether the row looks like a span, or like a line of an application's log."""
    is_span = not SPAN_IDS.isdisjoint(fields) or {"name", "attributes"} <= fields.keys()
    is_event = str(fields.get("event")).startswith("request.")
    is_line = not LOG_LEVELS.isdisjoint(fields) and not fields.keys().isdisjoint(("msg", "message", "event", "body"))
    return is_span or is_event or is_line
