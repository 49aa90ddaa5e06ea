"""Write a conversation as each API's request and response, whole or streamed. None of it uses the code that reads."""

import json
from dataclasses import dataclass


@dataclass
class Exchange:
    """A call: `history` and `answer` are messages in the stored form, and `tools` are functions."""

    system: str
    history: list
    answer: dict
    tools: list


def pieces(text, rng):
    """Cut a text at random places, as a stream does."""
    cuts = sorted(rng.sample(range(1, len(text)), min(max(len(text) - 1, 0), rng.randrange(4)))) if text else []
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True) if text]


def calls_of(message):
    return [(call["id"], *call["function"].values()) for call in message.get("tool_calls", [])]


def present(**fields):
    return {name: value for name, value in fields.items() if value}


def chat_message(message):
    calls = [
        {"id": key, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for key, name, arguments in calls_of(message)
    ]
    extras = present(tool_calls=calls, tool_call_id=message.get("tool_call_id"))
    extras |= present(reasoning=message.get("reasoning_content"))
    return {"role": message["role"], "content": message["content"] or None} | extras


def chat(call, rng, streamed):
    system = [{"role": "system", "content": call.system}] if call.system else []
    request = {"model": "m", "messages": system + list(map(chat_message, call.history))}
    request |= present(tools=[{"type": "function", "function": tool} for tool in call.tools])
    message = chat_message(call.answer)
    if not streamed:
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return request, {"object": "chat.completion", "choices": [choice], "usage": {"total_tokens": 9}}
    deltas = [{"role": "assistant"}]
    deltas += [{key: piece} for key in ("reasoning", "content") for piece in pieces(message.get(key) or "", rng)]
    for index, (key, name, arguments) in enumerate(calls_of(call.answer)):
        deltas.append({"tool_calls": [{"index": index, "id": key, "function": {"name": name}}]})
        for piece in pieces(json.dumps(arguments), rng):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    choices = [[{"index": 0, "delta": delta, "finish_reason": None}] for delta in deltas]
    choices += [[{"index": 0, "delta": {}, "finish_reason": "stop"}], []]
    return request, [{"object": "chat.completion.chunk", "choices": listed} for listed in choices]


def response_items(message):
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
    items = []
    if reasoning := message.get("reasoning_content"):
        items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]})
    if message["content"]:
        part = {"type": "input_text" if message["role"] == "user" else "output_text", "text": message["content"]}
        items.append({"type": "message", "role": message["role"], "content": [part]})
    for key, name, arguments in calls_of(message):
        items.append({"type": "function_call", "id": "fc", "call_id": key, "name": name})
        items[-1]["arguments"] = json.dumps(arguments)
    return items


def responses(call, rng, streamed):
    request = {"model": "m", "input": [item for message in call.history for item in response_items(message)]}
    request |= present(instructions=call.system, tools=[{"type": "function", **tool} for tool in call.tools])
    body = {"object": "response", "status": "completed", "error": None, "output": response_items(call.answer)}
    if not streamed:
        return request, body
    events = [{"type": "response.created", "response": body | {"status": "in_progress", "output": []}}]
    events += [{"type": "response.output_text.delta", "delta": text} for text in pieces(call.answer["content"], rng)]
    events += [{"type": "response.output_item.done", "item": item} for item in body["output"]]
    return request, [*events, {"type": "response.completed", "response": body | rng.choice([{}, {"output": []}])}]


def grouped(history, parts_of, key, answerer="assistant"):
    """Return turns for an API in which the results of one turn's calls are parts of one user turn."""
    turns = []
    for previous, message in zip([{}, *history], history, strict=False):
        if message["role"] == previous.get("role") == "tool":
            turns[-1][key] += parts_of(message)
        else:
            turns.append({"role": answerer if message["role"] == "assistant" else "user", key: parts_of(message)})
    return turns


def parts_writer(text, reasoning, call, result):
    """Return a function that writes a message as parts, from the functions that write each kind of part."""

    def parts_of(message):
        if message["role"] == "tool":
            return [result(message["tool_call_id"], message["content"])]
        thoughts = [reasoning(message["reasoning_content"])] if "reasoning_content" in message else []
        texts = [text(message["content"])] if message["content"] else []
        return thoughts + texts + [call(*fields) for fields in calls_of(message)]

    return parts_of


anthropic_blocks = parts_writer(
    lambda text: {"type": "text", "text": text},
    lambda text: {"type": "thinking", "thinking": text, "signature": "AAAA"},
    lambda key, name, arguments: {"type": "tool_use", "id": key, "name": name, "input": arguments},
    lambda key, text: {"type": "tool_result", "tool_use_id": key, "content": [{"type": "text", "text": text}]},
)


def anthropic(call, rng, streamed):
    request = {"model": "m", "max_tokens": 99, "messages": grouped(call.history, anthropic_blocks, "content")}
    tools = [{"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in call.tools]
    request |= present(system=call.system and [{"type": "text", "text": call.system}], tools=tools)
    body = {"type": "message", "role": "assistant", "content": anthropic_blocks(call.answer), "stop_reason": "end_turn"}
    if not streamed:
        return request, body
    events = [{"type": "message_start", "message": body | {"content": [], "stop_reason": None}}, {"type": "ping"}]
    for index, block in enumerate(body["content"]):
        if block["type"] == "tool_use":
            start = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": p} for p in pieces(json.dumps(block["input"]), rng)]
        else:
            start = {"type": block["type"], block["type"]: ""}
            deltas = [{"type": f"{block['type']}_delta", block["type"]: p} for p in pieces(block[block["type"]], rng)]
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    return request, [*events, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"}]


gemini_parts = parts_writer(
    lambda text: {"text": text},
    lambda text: {"text": text, "thought": True},
    lambda key, name, arguments: {
        "functionCall": {"id": key, "name": name, "args": arguments},
        "thoughtSignature": "A",
    },
    lambda key, text: {"functionResponse": {"id": key, "response": json.loads(text)}},
)


def gemini(call, rng, streamed):
    request = {"contents": grouped(call.history, gemini_parts, "parts", "model")}
    request |= present(systemInstruction=call.system and {"parts": [{"text": call.system}]})
    request |= present(tools=call.tools and [{"functionDeclarations": call.tools}])

    def body(parts, **more):
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **more}], "usageMetadata": {}}

    parts = gemini_parts(call.answer)
    if not streamed:
        return request, body(parts, finishReason="STOP")
    split = [[part | {"text": p} for p in pieces(part["text"], rng)] if "text" in part else [part] for part in parts]
    return request, [*(body([part]) for group in split for part in group), body([{"text": ""}], finishReason="STOP")]


converse_blocks = parts_writer(
    lambda text: {"text": text},
    lambda text: {"reasoningContent": {"reasoningText": {"text": text, "signature": "AAAA"}}},
    lambda key, name, arguments: {"toolUse": {"toolUseId": key, "name": name, "input": arguments}},
    lambda key, text: {"toolResult": {"toolUseId": key, "content": [{"json": json.loads(text)}]}},
)


def converse(call, rng, streamed):
    request = {"modelId": "m", "messages": grouped(call.history, converse_blocks, "content")}
    specs = [
        {"toolSpec": {"name": t["name"], "description": t["description"], "inputSchema": {"json": t["parameters"]}}}
        for t in call.tools
    ]
    request |= present(system=call.system and [{"text": call.system}, {"cachePoint": {"type": "default"}}])
    request |= present(toolConfig=present(tools=specs))
    blocks = converse_blocks(call.answer)
    if not streamed:
        return request, {"output": {"message": {"role": "assistant", "content": blocks}}, "stopReason": "end_turn"}
    events = [{"messageStart": {"role": "assistant"}}]
    for index, block in enumerate(blocks):
        if use := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": use["toolUseId"], "name": use["name"]}}
            events.append({"contentBlockStart": {"start": start, "contentBlockIndex": index}})
            deltas = [{"toolUse": {"input": piece}} for piece in pieces(json.dumps(use["input"]), rng)]
        elif "text" in block:
            deltas = [{"text": piece} for piece in pieces(block["text"], rng)]
        else:
            deltas = [{"reasoningContent": {"text": piece}} for piece in pieces(call.answer["reasoning_content"], rng)]
        events += [{"contentBlockDelta": {"delta": delta, "contentBlockIndex": index}} for delta in deltas]
    return request, [*events, {"messageStop": {"stopReason": "end_turn"}}, {"metadata": {"usage": {}}}]


def harmony_messages(message):
    def said(text, **more):
        return {"role": message["role"], "content": [{"type": "text", "text": text}], **more}

    if message["role"] != "assistant":
        return [said(message["content"])]
    messages = [said(message["reasoning_content"], channel="analysis")] if "reasoning_content" in message else []
    if message["content"]:
        messages.append(said(message["content"], channel="commentary" if "tool_calls" in message else "final"))
    calls = calls_of(message)
    return messages + [said(json.dumps(args), channel="commentary", recipient=f"functions.{f}") for _, f, args in calls]


def harmony(call, rng, streamed):
    """Harmony has no stream of its own. Its answer comes as messages, or as the text that the model wrote."""
    tools = call.tools and {"functions": {"name": "functions", "tools": call.tools}}
    developer = {"type": "developer_content"} | present(instructions=call.system, tools=tools)
    messages = [{"role": "developer", "content": [developer]}] if len(developer) > 1 else []
    messages += [written for message in call.history for written in harmony_messages(message)]
    answer = harmony_messages(call.answer)
    if not streamed:
        return {"messages": messages}, answer
    texts = [
        f"<|channel|>{m['channel']}{' to=' + m['recipient'] if 'recipient' in m else ''}<|message|>"
        + m["content"][0]["text"]
        for m in answer
    ]
    return {"messages": messages}, "<|end|><|start|>assistant".join(texts) + "<|return|>"


otel_parts = parts_writer(
    lambda text: {"type": "text", "content": text},
    lambda text: {"type": "reasoning", "content": text},
    lambda key, name, arguments: {"type": "tool_call", "id": key, "name": name, "arguments": arguments},
    lambda key, text: {"type": "tool_call_response", "id": key, "response": json.loads(text)},
)


def otel_attributes(call):
    values = present(
        system_instructions=call.system and [{"type": "text", "content": call.system}],
        **{
            "tool.definitions": [{"type": "function", **tool} for tool in call.tools],
            "input.messages": [{"role": message["role"], "parts": otel_parts(message)} for message in call.history],
            "output.messages": [{"role": "assistant", "parts": otel_parts(call.answer), "finish_reason": "stop"}],
        },
    )
    attributes = {f"gen_ai.{name}": json.dumps(value) for name, value in values.items()}
    return attributes | {"gen_ai.operation.name": "chat", "gen_ai.system": "openai", "gen_ai.request.model": "m"}


def otlp(*spans):
    """Return OTLP's JSON for spans with these attributes."""

    def listed(attributes):
        return [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]

    spans = [{"traceId": "t", "spanId": f"s{n}", "attributes": listed(span)} for n, span in enumerate(spans)]
    return {"resourceSpans": [{"resource": {"attributes": listed({"a": "b"})}, "scopeSpans": [{"spans": spans}]}]}


def event_stream(events):
    named = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    return "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(named, events, strict=True))


WRITERS = (chat, responses, anthropic, gemini, converse, harmony)
