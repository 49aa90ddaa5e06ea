"""Find a logged request and its response by their shapes, wherever a gateway, a tracer or a trainer has put them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hs_assets.conversations.columnar import plain_name
from hs_assets.conversations.conversation import NOT_A_CALL, InvalidRow
from hs_assets.conversations.formats import bedrock, columns, otel, sglang, spans
from hs_assets.conversations.formats.answers import is_said_by_model
from hs_assets.conversations.formats.envelopes import opened
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, first_of
from hs_assets.conversations.formats.media import refuse_media_columns
from hs_assets.conversations.formats.messages import is_turns
from hs_assets.conversations.formats.nesting import Node, nodes_of
from hs_assets.conversations.formats.responses import FAILED, Response, first_object, refuse_failure
from hs_assets.recipe.data import Columns

REQUESTS = ("request", "request_body", "req", "body", "payload", "input")
RESPONSES = ("response_body", "res", "resp", "result", "modeloutput", "output_messages", "completions")
REQUEST_LIKE_NAME = re.compile(r"request|^req$|input|params$|^obj$|^kwargs$")
BODY_NAME = re.compile(r"request|body|modelinput|create_params")
TURN_LISTS = (*columns.MESSAGES, "input", "inputs", "prompt", "input_messages")
TRAJECTORIES = ("trajectory", "traj", "rollout", "transcript", "history", "chat_history", "steps", "items")
PROMPTS = ("prompt", "input", "inputs", "contents", "prompt_token_ids")
PROMPT_COLUMNS = {*columns.PROMPTS, *columns.FALLBACK_PROMPTS, *columns.CONTEXTS}
CONTENT_COLUMNS = {*PROMPT_COLUMNS, *columns.ANSWERS, *columns.FALLBACK_ANSWERS}
# What lies under such a name is about another call than the row's own.
OTHER_CALL = re.compile(r"reject|judg|grade|reward|critic|verif|expected|reference|truth|gold|previous|parent|^eval")
FAILED_STATUSES = {"error", "errored", "failure", "failed", "expired", "canceled", "cancelled", "status_code_error"}
FAILED_CODES = (*range(2, 17), *range(400, 600))  # gRPC's and HTTP's. In OpenTelemetry, 1 is success and 2 an error.
ERROR_MESSAGE = re.compile(
    r"error|fail|bad.request|internal.(server.)?error|invalid|resource.exhausted|deadline.exceeded|permission.denied",
    re.IGNORECASE,
)
SEVERAL_PROMPTS = "several prompts in one request"


@dataclass
class Call:
    """A row, and what is nested in it of a call to a model. A plain row has neither a request nor a response."""

    fields: Fields  # the row's columns, with those of its request in place of the request
    settings: list[Fields]  # the objects that may say how it was served, the most direct first
    request: Node | None = None
    response: Node | None = None
    nodes: Sequence[Node] = ()
    is_span: bool = False  # whether the row says that it is a call to a model

    @property
    def is_logged(self) -> bool:
        return bool(self.request or self.response or self.is_span)

    @property
    def is_request(self) -> bool:
        """Return whether the turns were sent to a model. If not, they may be a whole conversation."""
        request = self.request
        return bool(request and (REQUEST_LIKE_NAME.search(request.name) or _is_body(request)))

    @property
    def is_api_call(self) -> bool:
        """Return whether the request is the body that an API got, so that its answer may be any body that came back."""
        request = self.request
        return bool(request and not self.is_span and (BODY_NAME.search(request.name) or _is_body(request)))

    @property
    def asks_for_json(self) -> bool:
        """Return whether the request mentions JSON, in its options or in its turns."""
        asked = self.request.fields if self.request else first_of(self.fields, *TURN_LISTS)
        return "json" in str(asked).lower()

    def read_response(self) -> Response | None:
        """Return the response, or None if there is none in a wire format. Raises InvalidRow if the call failed."""
        for node in (self.request, self.response):
            for outer in node.lineage() if node else ():
                if outer is not self.request and (outer.parent or self.request):
                    refuse_failure(outer.fields)
        if self.request and _is_several(self.request.fields.get("prompt")):
            raise InvalidRow(SEVERAL_PROMPTS)
        if self.response and self.response.read_response:
            return self.response.read_response()
        objects = [node.fields for node in self.nodes]
        if self.request and spans.is_other_request(objects):
            raise InvalidRow(NOT_A_CALL)
        if self.request and "messages" not in self.fields and any(map(spans.is_other_body, objects)):
            raise InvalidRow(NOT_A_CALL)
        if (self.is_span or self.is_request) and any(map(_has_failed_status, self.settings)):
            raise InvalidRow(FAILED)
        return None


def find_call(row: Fields, fields: Fields, named: Columns) -> Call:
    """Return the call in a row, within the columns that the recipe names. Raises InvalidRow for any other span."""
    nodes = nodes_of(row, fields)
    kind = spans.kind_of(nodes)
    if len(nodes) == 1 and not kind and not nodes[0].read_response:
        return Call(fields, [fields])
    is_titan = not named.user and any("inputtext" in node.fields and BODY_NAME.search(node.name) for node in nodes)
    if is_titan or fields.get("schematype") == "ModelInvocationLog":
        bedrock.refuse_log_without_text([node.fields for node in nodes])
    if is_titan:
        raise InvalidRow("unsupported API", "Amazon Titan's own text format is not read, but Converse is")
    responses = [node for node in _within(nodes, named.assistant) if node.read_response]
    response = min(responses, key=lambda node: not _is_in_answer_column(node), default=None)
    if kind and kind not in spans.MODEL_KINDS and not (kind == "span" and response):
        raise InvalidRow(NOT_A_CALL, f"a span of the kind '{kind}'")

    prompt_column = named.messages or named.user
    request = None
    if prompt_column or not named.assistant or not _has_prompt(fields):
        request = _find_request(row, _within(nodes, prompt_column), is_traced=bool(kind or response))
    if response and not request and not named.assistant and not _answers_the_row(response, fields):
        response = None
    if not (request or response) and isinstance(fields.get("request"), dict) and spans.is_other_request([fields]):
        raise InvalidRow(NOT_A_CALL)
    # A prompt or an answer may itself be JSON, and what that holds is not about the row.
    envelopes = {outer.path for node in (request, response) if node for outer in node.lineage()}
    about = [node for node in nodes if not (_is_content(node, envelopes) or _is_of_another_call(node))]
    settings = [node.fields for node in ([request] if request else []) + about]
    if request:
        fields = _with_request(nodes[0].fields, request)
    return Call(fields, settings, request, response, nodes, is_span=kind in spans.MODEL_KINDS)


def turn_list(fields: Fields, names: tuple[str, ...] = (*TURN_LISTS, *TRAJECTORIES)) -> str | None:
    """Return the first of these names under which an object has a list of turns."""
    return next((name for name in names if name in fields and is_turns(fields[name])), None)


def _is_several(prompt: Any) -> bool:
    """Return whether a Completions prompt is a batch of texts, or of lists of token ids."""
    return isinstance(prompt, list) and len(prompt) > 1 and all(isinstance(item, str | list) for item in prompt)


def _is_of_another_call(node: Node) -> bool:
    return any(map(OTHER_CALL.search, node.path))


def _is_content(node: Node, envelopes: set[tuple[str, ...]]) -> bool:
    if node.name == "request" and node.parent and node.parent.name in otel.NAMESPACES:  # its options and tools
        return False
    return any(outer.name in CONTENT_COLUMNS and outer.path not in envelopes for outer in node.lineage())


def _within(nodes: list[Node], column: str | None) -> list[Node]:
    """Return the nodes in the column that the recipe names or, if it names none, those of the row's own call."""
    if not column:
        return [node for node in nodes if not _is_of_another_call(node)]
    path = tuple(map(plain_name, column.split(".")))
    return [node for node in nodes if node.path[: len(path)] == path]


def _find_request(row: Fields, nodes: list[Node], is_traced: bool) -> Node | None:
    """Return the outermost object that holds a prompt. Raises AmbiguousColumns if several are alike in rank."""
    root = nodes[0].fields if nodes and not nodes[0].path else {}
    if "instruction" in root:
        return None
    found = [node for node in nodes if node.path and not node.read_response and _is_request(node, is_traced)]
    if _has_prompt(root, besides={node.path[0] for node in found}):
        has_list = _has_list(root)
        found = [node for node in found if _is_named_request(node) or (not has_list and "request" in node.path[0])]
    if not found:
        return None

    def rank(node: Node) -> tuple[bool, bool, int, bool]:
        is_answer = any(name in columns.ANSWERS for name in node.path)
        return not _is_named_request(node), is_answer, len(node.path), not REQUEST_LIKE_NAME.search(node.name)

    first, *others = sorted(found, key=rank)
    for other in others:
        is_peer = other.name == first.name or not (REQUEST_LIKE_NAME.search(first.name) or first.name in REQUESTS)
        if rank(other) == rank(first) and is_peer and other.fields != first.fields:
            raise columns.AmbiguousColumns(columns.UNKNOWN, row)
    return first


def _is_request(node: Node, is_traced: bool) -> bool:
    fields = node.fields
    if turn_list(fields) or ("messages" in fields and node.name in REQUESTS):
        return True
    if fields.keys() & {"text", "input_ids"} and (node.name == "obj" or "sampling_params" in fields):
        return True
    if is_traced and node.name in ("request", "request_body") and isinstance(fields.get("text"), str):
        return True
    is_named = node.name not in ("input", "inputs") and bool(node.name in REQUESTS or BODY_NAME.search(node.name))
    prompt = first_of(fields, *PROMPTS)
    has_prompt = isinstance(prompt, list) or (isinstance(prompt, str) and not isinstance(decoded(prompt), dict))
    if is_named and len(node.path) == 1 and "model" in fields and isinstance(prompt, str):
        return True
    has_prompt |= is_named and isinstance(prompt, dict) and "id" in prompt  # the server has stored it
    return has_prompt and (is_named or is_traced or "model" in fields or "parts" in first_object(prompt))


def _is_named_request(node: Node) -> bool:
    return node.path[0] in REQUESTS and node.path[1:] in ((), ("body",))


def _is_body(node: Node) -> bool:
    return "model" in node.fields and node.name in REQUESTS


def _has_prompt(fields: Fields, besides: frozenset[str] | set[str] = frozenset()) -> bool:
    """Return whether the row has a prompt in a column of its own."""
    names = {*columns.PROMPTS, "input", "inputs", "chosen"}
    if any(isinstance(opened(fields[name]), str) for name in columns.answer_columns(fields)):
        names |= {name for name in ("user", "human", "q") if " " in str(fields.get(name))}  # one word may be an id
    has_text = any(isinstance(fields[name], str | list) for name in fields.keys() & names - besides)
    return has_text or _has_list(fields, besides)


def _has_list(fields: Fields, besides: frozenset[str] | set[str] = frozenset()) -> bool:
    name = columns.list_column(fields)
    return bool(name and name not in besides and decoded(fields[name]))


def _is_in_answer_column(node: Node) -> bool:
    return not node.path or any(name in columns.ANSWERS or name in RESPONSES for name in node.path)


def _answers_the_row(response: Node, fields: Fields) -> bool:
    """Return whether a response is the answer to the row's own prompt, and not a copy or the prompt itself."""
    if not response.path or response.path[0] in (*columns.ANSWERS, *columns.FALLBACK_ANSWERS):
        return True
    return response.path[0] not in PROMPT_COLUMNS and not fields.keys() & columns.ANSWERS


def _with_request(row: Fields, request: Node) -> Fields:
    """Return the row's columns with the request's prompt among them, and the answer that lies nearest to it."""
    body = request.fields
    refuse_media_columns(body)
    name = turn_list(body) or ("messages" if "messages" in body else None)
    asked = first_of(body, *sorted(columns.PROMPTS), "message", "input")
    if name in columns.HISTORIES and isinstance(asked, str) and REQUEST_LIKE_NAME.search(request.name):
        prompt = {"history": body[name], "prompt": asked}
    elif name:
        prompt = {"messages": body[name]}
    else:
        body = sglang.to_request(body) or body
        prompt = {"prompt": first_of(body, "prompt", "input", "inputs", "contents")}
    prompt["system"] = first_of(body, *columns.SYSTEMS, "instructions", "preamble")
    prompt["prompt_token_ids"] = first_of(body, "prompt_token_ids", "input_ids")
    left_out = {request.path[0], *PROMPT_COLUMNS, *columns.MESSAGES}
    if name == "messages" and "model" in body and not columns.is_phrase(str(row.get("system"))):
        left_out.add("system")  # one word beside a whole request names the provider or the service
    outer = {key: value for key, value in row.items() if key not in left_out}
    if answers := next(filter(None, (_answer_columns(node, request) for node in request.lineage())), None):
        outer = {key: value for key, value in outer.items() if key not in columns.ANSWERS} | answers
    return outer | fields_of(prompt)


def _answer_columns(node: Node, request: Node) -> Fields:
    """Return the values that may be the answer in an object around a request, under the names of answer columns."""
    beside = {key: value for key, value in node.fields.items() if key not in request.path}
    answers = {key: value for key, value in beside.items() if key in columns.ANSWERS}
    if "response" not in answers:
        body = opened(beside.get("response_body"))  # its name says that JSON in it is the API's
        answers |= fields_of({"response": body or first_of(beside, *RESPONSES)})
    if answers or node is request:
        return answers
    messages = (value for key, value in beside.items() if is_said_by_model(value) and not OTHER_CALL.search(key))
    return fields_of({"response": next(messages, None)})


def _has_failed_status(fields: Fields) -> bool:
    """Return whether a record says in words that its call failed. With a response there, it means the task."""
    words: list[Any] = [fields.get(name) for name in ("status", "status_code", "level", "type", "code")]
    status = decoded(fields.get("status"))
    if isinstance(status, dict) and status.get("code") in FAILED_CODES:
        return True
    if status and "processed_time" in fields:  # Vertex AI leaves the status of a batch's row empty unless it failed
        return True
    if isinstance(status, str) and ERROR_MESSAGE.match(status):
        return True
    return any(isinstance(word, str) and word.lower() in FAILED_STATUSES for word in words)
