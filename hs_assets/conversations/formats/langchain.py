"""LangChain's messages and results, as it serializes them for tracers and message stores."""

from typing import Any

from hs_assets.conversations.formats.fields import Fields, fields_of
from hs_assets.conversations.formats.responses import Response, checked, first_object, object_of

EXTRAS = ("additional_kwargs", "provider_specific_fields")  # where a message keeps what its class has no field for
KEPT_EXTRAS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "tool_call_id", "name")


def is_response(body: Fields) -> bool:
    return bool(_generation(body).keys() & {"generation_info", "generationInfo", "message"})


def read_response(body: Fields) -> Response:
    generation = _generation(body)
    checked(object_of(generation.get("generation_info") or generation.get("generationInfo")))
    return Response([generation.get("message") or {"role": "assistant", "content": generation.get("text")}])


def to_turn(turn: Fields) -> Fields:
    """Return a turn's fields without the wrapper around them, and with its extras among them."""
    if isinstance(turn.get("kwargs"), dict) and isinstance(turn.get("id"), list):
        turn = {"type": _role(turn["id"][-1])} | fields_of(turn["kwargs"])
    elif isinstance(turn.get("data"), dict) and "content" in turn["data"] and "content" not in turn:
        turn = fields_of(turn["data"]) | fields_of({"type": turn.get("type")})
    if str(turn.get("type")).endswith(("Message", "MessageChunk")):
        turn = turn | {"type": _role(turn["type"])}
    for name in EXTRAS:
        if isinstance(turn.get(name), dict):
            extras = {key: turn[name].get(key) for key in KEPT_EXTRAS}
            if not isinstance(extras["reasoning"], str):  # it is then a copy of a part
                del extras["reasoning"]
            turn = fields_of(extras) | turn
    return turn


def _role(class_name: Any) -> str:
    return str(class_name).removesuffix("Chunk").removesuffix("Message").lower()


def _generation(body: Fields) -> Fields:
    generations = body.get("generations")
    if isinstance(generations, list) and generations and isinstance(generations[0], list):  # one list for each prompt
        generations = generations[0]
    return first_object(generations)
