"""OpenAI's Chat Completions and Completions, with the token ids that vLLM and SGLang add to them."""

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields, first_of
from hs_assets.conversations.formats.responses import (
    SERVER_TOOL,
    Response,
    append_text,
    checked,
    first_object,
    object_of,
    objects_of,
    unfinished_stream,
)

OBJECTS = ("chat.completion", "text_completion")
TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal")
ANSWER_IDS = ("token_ids", "output_ids", "output_token_ids", "response_token_ids")


def is_response(body: Fields) -> bool:
    choice = first_object(body.get("choices"))
    if isinstance(choice.get("message"), dict) or ("choices" in body and body.get("object") in OBJECTS):
        return True
    # A quiz has choices with a text as well.
    return "text" in choice and ("finish_reason" in choice or "usage" in body or "logprobs" in choice)


def read_response(body: Fields) -> Response:
    choice = checked(first_object(checked(body)["choices"]))
    message = object_of(choice.get("message")) or {"content": choice.get("text")}
    _refuse_search(body, message)
    extras = object_of(choice.get("provider_specific_fields"))  # a gateway moves what OpenAI does not define here
    ids = {key: value for source in (body, extras, choice) for key, value in source.items() if value}
    return Response(
        [message | {"role": "assistant"}],
        prompt_ids=ids.get("prompt_token_ids"),
        answer_ids=first_of(ids, *ANSWER_IDS),
    )


def is_event(event: Fields) -> bool:
    choice = first_object(event.get("choices"))
    is_chunk = event.get("object") == "chat.completion.chunk" or "delta" in choice
    return is_chunk or ("text" in choice and is_response(event))


def join_events(events: list[Fields]) -> Fields:
    """Return the response that a stream's chunks add up to. Of several choices, the first is kept."""
    message: Fields = {}
    calls: list[Fields] = []
    answer_ids: list[int] = []
    finished = False
    for event in events:
        for choice in objects_of(checked(event).get("choices")):
            if choice.get("index"):
                continue
            finished |= bool(checked(choice).get("finish_reason"))
            delta = object_of(choice.get("delta")) or {"content": choice.get("text")}
            _refuse_search(event, delta)
            if isinstance(delta.get("content"), list):
                delta = delta | _texts_in(delta["content"])
            for key in TEXT_FIELDS:
                append_text(message, key, delta.get(key))
            for piece in objects_of(delta.get("tool_calls")):
                _add_to_call(calls, piece)
            if delta.get("function_call"):
                _add_to_call(calls, {"function": delta["function_call"]})
            if isinstance(choice.get("token_ids"), list):
                answer_ids += choice["token_ids"]
    if not finished:
        raise unfinished_stream("finish_reason")
    prompt_ids = events[0].get("prompt_token_ids") or first_object(events[0].get("choices")).get("prompt_token_ids")
    choice = {"message": message | {"tool_calls": calls}, "token_ids": answer_ids}
    return {"choices": [choice], "prompt_token_ids": prompt_ids}


def _refuse_search(body: Fields, message: Fields) -> None:
    """Raise InvalidRow if the server searched for the model, whose prompt then held more than the request."""
    context = message.get("context")
    is_grounded = isinstance(context, dict) and context.get("citations")
    if is_grounded or message.get("executed_tools") or body.get("search_results") or body.get("citations"):
        raise InvalidRow(SERVER_TOOL, "search")


def _texts_in(parts: list[Fields]) -> Fields:
    """Return the text and the reasoning in a delta's content parts, as Mistral streams them."""
    texts: Fields = {"content": ""}
    for part in objects_of(parts):
        append_text(texts, "content", part.get("text"))
        thinking = part.get("thinking")
        thought = _texts_in(thinking)["content"] if isinstance(thinking, list) else thinking
        append_text(texts, "reasoning_content", thought)
    return texts


def _add_to_call(calls: list[Fields], piece: Fields) -> None:
    """Add a delta to the call with its index. Some servers give all calls one index, and tell them apart by id."""
    function = object_of(piece.get("function"))
    call = next((call for call in reversed(calls) if call["index"] == piece.get("index")), None)
    if call is None or (function.get("name") and call["id"] and piece.get("id") not in (None, "", call["id"])):
        call = {"index": piece.get("index"), "id": None}
        calls.append(call)
    call["id"] = call["id"] or piece.get("id")
    if function.get("name") != call.get("name"):  # some servers repeat the name in every delta
        append_text(call, "name", function.get("name"))
    append_text(call, "arguments", function.get("arguments"))
