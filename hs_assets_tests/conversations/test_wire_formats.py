"""Random conversations are written in each wire format, at random nestings, and must be read back the same."""

import json
import random

import pytest

from hs_assets_tests.support import wire_formats as wire
from hs_assets_tests.support.reading import assistant, jsonl, read, user

WORDS = ["tide", "é", "日本語", '"q"', "\\", "\n", "{", "[1]", "data: {", "it's", '{"role": "user"}', " ", "\u2028"]
NAMES = [
    ("request", "response"),
    ("input", "output"),
    ("request_body", "response_body"),
    ("modelInput", "modelOutput"),
    ("responses_create_params", "response"),
    ("sent", "received"),
]
WRAPPERS = ["payload", "data", "body", "span", "record", "json", "details"]
ROWS = 40


def random_call(rng, number):
    def text():
        return "w" + "".join(rng.choices(WORDS, k=rng.randrange(5))) + "."

    def answer(key, may_call):
        names = rng.choices([tool["name"] for tool in tools], k=rng.randrange(3)) if tools and may_call else []
        calls = [
            {"id": f"{key}_{n}", "type": "function", "function": {"name": name, "arguments": arguments()}}
            for n, name in enumerate(names)
        ]
        content = rng.choice(["", text()]) if calls else rng.choice([text(), json.dumps(arguments() | {"a": 1})])
        return assistant(content, **wire.present(reasoning_content=rng.choice(["", text()]), tool_calls=calls))

    def arguments():
        return rng.choice([{}, {"z": text(), "a": [1, None]}, {"messages": [user("Q")], "finish_reason": "length"}])

    schema = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "array"}}}
    tools = [{"name": f"f{n}", "description": text(), "parameters": schema} for n in range(rng.randrange(3))]
    history = [user(f"{number} {text()}")]
    for turn in range(rng.randrange(3)):
        history.append(answer(f"c{turn}", may_call=True))
        results = [
            {"role": "tool", "content": json.dumps({"r": text()}, ensure_ascii=False), "tool_call_id": call["id"]}
            for call in history[-1].get("tool_calls", [])
        ]
        history += results or [user(text())]
    return wire.Exchange(rng.choice(["", text()]), history, answer("last", may_call=True), tools)


def expected(call, has_ids=True):
    system = [{"role": "system", "content": call.system}] if call.system else []
    history = [turn | {"train": False} if turn["role"] == "assistant" else turn for turn in call.history]
    messages = json.loads(json.dumps([*system, *history, call.answer]))
    for message in () if has_ids else messages:
        message.pop("tool_call_id", None)
        for called in message.get("tool_calls", ()):
            del called["id"]
    return messages, [{"type": "function", "function": tool} for tool in call.tools] or None


def wrapped(row, rng):
    """Return the row inside up to three objects, each of which may be stored as text."""
    for _ in range(rng.randrange(4)):
        row = {"time": 1, "metadata": {"team": "a"}, rng.choice(WRAPPERS): rng.choice([row, json.dumps(row)])}
    return row


def nested(request, response, rng, is_stream):
    if is_stream:
        lines = "\n".join(map(json.dumps, response))
        response = rng.choice([response, wire.event_stream(response), lines, list(map(json.dumps, response))])
    names = NAMES if is_stream or isinstance(response, dict) else NAMES[:-1]  # bare turns need a telling name
    request = rng.choice([request, json.dumps(request), repr(request), {"headers": {"a": "b"}, "body": request}])
    if is_stream or isinstance(response, dict):
        response = rng.choice([response, json.dumps(response), {"status_code": 200, "headers": {}, "body": response}])
    return wrapped(dict(zip(rng.choice(names), (request, response), strict=True)), rng)


def assert_read_back(path, calls, **options):
    rows, stats = read(path, max_dropped=1)
    assert stats.examples.keys() <= {"not a model call"}, stats.examples
    assert [(row.messages, row.tools) for row in rows] == [expected(call, **options) for call in calls]
    return stats


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("write", wire.WRITERS)
def test_a_call_is_read_back_at_any_nesting(tmp_path, write, streamed):
    rng = random.Random(f"{write.__name__} {streamed}")
    calls = [random_call(rng, number) for number in range(ROWS)]
    is_harmony = write is wire.harmony
    rows = [nested(*write(call, rng, streamed), rng, streamed and not is_harmony) for call in calls]
    assert_read_back(jsonl(tmp_path, rows), calls, has_ids=not is_harmony)


@pytest.mark.parametrize("write", wire.WRITERS[:-1])
def test_a_stream_that_stops_early_is_dropped(tmp_path, write):
    rng = random.Random(write.__name__)
    rows = []
    for number in range(ROWS // 4):
        request, events = write(random_call(rng, number), rng, True)
        stream = wire.event_stream(events[: rng.randint(1, max(1, len(events) - 2))])
        rows.append(wrapped({"request": request, "response": stream}, rng))
    assert read(jsonl(tmp_path, [*rows, {"prompt": "Q"}]), max_dropped=1)[1].dropped == {"answer cut off": len(rows)}


@pytest.mark.parametrize("layout", ["spans", "otlp lines", "otlp document"])
def test_spans_are_read_back_and_the_other_steps_are_counted(tmp_path, layout):
    rng = random.Random(layout)
    calls = [random_call(rng, number) for number in range(ROWS)]
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "f"}
    spans = [span for call in calls for span in (tool, wire.otel_attributes(call))]
    if layout == "spans":
        path = jsonl(tmp_path, [wrapped({"name": "step", "attributes": span}, rng) for span in spans])
    elif layout == "otlp lines":
        path = jsonl(tmp_path, [wire.otlp(*spans[:30]), wire.otlp(*spans[30:])])
    else:
        path = jsonl(tmp_path, [json.dumps(wire.otlp(*spans), indent=1)])
    assert assert_read_back(path, calls).dropped == {"not a model call": ROWS}


@pytest.mark.parametrize("write", wire.WRITERS[:4])
def test_a_batch_is_joined_across_files(tmp_path, write):
    rng = random.Random(write.__name__)
    calls = [random_call(rng, number) for number in range(ROWS)]
    requests = []
    results = []
    for number, call in enumerate(calls):
        request, response = write(call, rng, False)
        key = {"key" if write is wire.gemini else "custom_id": f"request-{number}"}
        if write is wire.anthropic:
            halves = {"params": request}, {"result": {"type": "succeeded", "message": response}}
        elif write is wire.gemini:
            halves = {"request": request}, {"response": response}
        else:
            halves = {"method": "POST", "body": request}, {"response": {"status_code": 200, "body": response}}
        requests.append(key | halves[0])
        results.append(key | halves[1])
    jsonl(tmp_path, requests, "input.jsonl")
    jsonl(tmp_path, rng.sample(results, ROWS), "answers.jsonl")
    assert_read_back(tmp_path, calls)


@pytest.mark.parametrize("write", wire.WRITERS[:-1])
def test_events_that_are_logged_one_by_one_are_joined(tmp_path, write):
    rng = random.Random(write.__name__)
    calls = [random_call(rng, number) for number in range(ROWS // 4)]
    written = [write(call, rng, True) for call in calls]
    captured = [line for request, events in written for line in (request | {"stream": True}, wire.event_stream(events))]
    assert_read_back(jsonl(tmp_path, captured, "capture.log"), calls)

    rows = [{"request_id": number, "request": request} for number, (request, _) in enumerate(written)]
    events = [(step, number, event) for number, call in enumerate(written) for step, event in enumerate(call[1])]
    rows += [{"request_id": number, "chunk": event} for _, number, event in sorted(events)]
    assert_read_back(jsonl(tmp_path, rows), calls)


def completions_record(prompt, answer, rng):
    request = {"model": "m", "prompt": prompt}
    choices = [{"text": piece, "finish_reason": None} for piece in wire.pieces(answer, rng)]
    whole = {"choices": [{"text": answer, "finish_reason": "stop"}]}
    events = [{"choices": [choice]} for choice in [*choices, {"text": "", "finish_reason": "stop"}]]
    is_stream = rng.random() < 0.5
    return [json.dumps(nested(request, events if is_stream else whole, rng, is_stream))]


def vllm_lines(prompt, answer, rng):
    key = f"chatcmpl-{rng.getrandbits(64):x}"
    lines = [f"Request {key} details: prompt: {prompt!r}, prompt_token_ids: None, prompt_embeds shape: None."]
    lines.append(f"Received request {key}: params: SamplingParams(n=1, stop=[]), lora_request: None.")
    if rng.random() < 0.5:
        lines.append(f"Generated response {key}: output: {answer!r}, finish_reason: stop")
    else:
        start = f"Generated response {key} (streaming"
        lines += [f"{start} delta): output: {piece!r}, finish_reason: None" for piece in wire.pieces(answer, rng)]
        lines.append(f"{start} complete): output: {answer!r}, finish_reason: streaming_complete")
    return [f"(APIServer pid=7) INFO 01-02 03:04:05 [request_logger.py:64] {line}" for line in lines]


def sglang_lines(prompt, answer, rng):
    out = {"text": answer, "meta_info": {"finish_reason": {"type": "stop", "matched": 2}}}
    record = {"event": "request.finished", "obj": {"text": prompt, "input_ids": None}, "out": out}
    obj = f"GenerateReqInput(rid='r', text={prompt!r}, input_ids=None, priority=<Priority.low: 1>)"
    finished = rng.choice([json.dumps(record), f"[2026-01-02 03:04:05] Finish: obj={obj}, out={out}"])
    return [f"[2026-01-02 03:04:05] Receive: obj={obj}", finished]


@pytest.mark.parametrize("write", [completions_record, vllm_lines, sglang_lines])
def test_a_rendered_call_is_read_back(tmp_path, write):
    rng = random.Random(write.__name__)
    calls = []
    lines = []
    for number in range(ROWS):
        call = random_call(rng, number)
        turns = [*call.history, call.answer]
        # A completions server knows only text, in which the reasoning and the calls stand as the template prints them.
        *history, answer = ({"role": turn["role"], "content": as_text(turn)} for turn in turns)
        calls.append(wire.Exchange(call.system, history, answer, []))
        shown = expected(calls[-1])[0][:-1]
        prompt = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in shown)
        lines += write(prompt + "<|im_start|>assistant\n", answer["content"], rng)
    assert_read_back(jsonl(tmp_path, lines, "server.log"), calls)


def as_text(message):
    reasoning = f"<think>{message['reasoning_content']}</think>" if "reasoning_content" in message else ""
    calls = "".join(f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in message.get("tool_calls", ()))
    return reasoning + message["content"] + calls


def damaged(value, rng):
    """Return a copy in which one value, at any depth, is of another kind or missing."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.12:
        junk = [None, 0, True, 1.5, "", "x", "{", [], {}, [None], [[1]], ["x"], [{}], {"a": {}}, [value], {"a": value}]
        return rng.choice(junk)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy = value.copy()
    copy[key] = damaged(value[key], rng)
    return copy


def test_a_damaged_call_is_read_or_dropped(tmp_path):
    rng = random.Random(0)
    rows = [{"prompt": "Q"}]
    for number in range(600):
        call = random_call(rng, number)
        request, response = rng.choice(wire.WRITERS)(call, rng, rng.random() < 0.5)
        row = rng.choice([{"request": request, "response": response}] * 5 + [wire.otlp(wire.otel_attributes(call))])
        rows.append(json.dumps(damaged(row, rng)))
    kept, stats = read(jsonl(tmp_path, rows), max_dropped=1)
    assert stats.read >= len(rows)
    assert all(isinstance(message["content"], str) for row in kept for message in row.messages)
