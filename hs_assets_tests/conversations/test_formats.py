import json
import random
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats import columns, detect
from hs_assets.conversations.formats.detect import FormatDetector
from hs_assets.recipe.data import Columns
from hs_assets_tests.support.reading import assistant, user

SYSTEM = {"role": "system", "content": "S"}
PAIR = [user("Q"), assistant("A")]
TWICE = [*PAIR, user("Q2"), assistant("A2")]
LAST_ONLY = [user("Q"), assistant("A", train=False), user("Q2"), assistant("A2")]
THOUGHT = [user("Q"), assistant("A", reasoning_content="R")]
FUNCTION = {"name": "f", "arguments": {"z": 1, "a": None}}
AS_TEXT = {"name": "f", "arguments": '{"z": 1, "a": null}'}
CALL = {"type": "function", "function": FUNCTION}
CALLED = [user("Q"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": '{"t": 7}'}, assistant("A")]
CALLED_BY_ID = [
    user("Q"),
    assistant("", reasoning_content="R", tool_calls=[{"id": "c", **CALL}]),
    {"role": "tool", "content": "7", "tool_call_id": "c"},
    assistant("A"),
]


def convert(row, **named):
    return FormatDetector(Columns(**named)).conversation(row)


def sharegpt(*turns):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns]}


def reply(reason="stop", **message):
    return {"choices": [{"index": 0, "message": assistant("A") | message, "finish_reason": reason}]}


def stream(*deltas):
    events = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    return [*events, {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}, {"choices": []}]


REQUEST = {"model": "m", "messages": [user("Q")]}
FORMATS = {
    "messages": ({"Messages": [{"Role": "USER", "Content": "Q"}, assistant("A", refusal=None)]}, PAIR),
    "bare list": (PAIR, PAIR),
    "messages as JSON text": ({"messages": json.dumps(PAIR)}, PAIR),
    "messages as pandas prints them": ({"messages": repr(PAIR)}, PAIR),
    "messages beside a prompt": ({"prompt": "Q", "messages": PAIR, "answer": "7"}, PAIR),
    "parts": (
        {"messages": [user([{"type": "text", "text": text} for text in ("a ", "b", "c")]), assistant("A")]},
        [user("a b\nc"), assistant("A")],
    ),
    "ids of an unknown tokenizer": ({"messages": [user("Q"), assistant("A", token_ids=[1])]}, PAIR),
    "cut off": ({"messages": [user("Q"), assistant("A", cut=True)]}, [user("Q"), assistant("A", cut=True)]),
    "reasoning field": ({"messages": [user("Q"), assistant("A", thinking="R")]}, THOUGHT),
    "reasoning part": (
        {"messages": [user("Q"), assistant([{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}])]},
        THOUGHT,
    ),
    "reasoning column": ({"question": "Q", "reasoning": "R", "answer": "A"}, THOUGHT),
    "weight 0": ({"messages": [user("Q", weight=0), assistant("A", weight=0), *TWICE[2:]]}, LAST_ONLY),
    "loss false": (
        {"messages": [user("Q"), assistant("A", loss=False), user("Q2"), assistant("A2", weight=1)]},
        LAST_ONLY,
    ),
    "call with text arguments": (
        {"messages": [user("Q"), assistant(None, tool_calls=[{"function": AS_TEXT}]), *CALLED[2:]]},
        CALLED,
    ),
    "legacy call, object result": (
        {
            "messages": [
                user("Q"),
                assistant(None, function_call=AS_TEXT),
                {"role": "function", "content": {"t": 7}},
                PAIR[1],
            ]
        },
        CALLED,
    ),
    "sharegpt": (sharegpt(("system", "S"), ("human", "Q"), ("gpt", "A")), [SYSTEM, *PAIR]),
    "sharegpt calls": (
        sharegpt(("human", "Q"), ("function_call", json.dumps(FUNCTION)), ("observation", '{"t": 7}'), ("gpt", "A")),
        CALLED,
    ),
    "sharegpt text then calls": (
        sharegpt(("human", "Q"), ("gpt", "A"), ("function_call", json.dumps([AS_TEXT, FUNCTION]))),
        [user("Q"), assistant("A", tool_calls=[CALL, CALL])],
    ),
    "blocks": (
        {
            "messages": [
                user("Q"),
                assistant(
                    [
                        {"type": "thinking", "thinking": "R"},
                        {"type": "tool_use", "id": "c", "name": "f", "input": FUNCTION["arguments"]},
                    ]
                ),
                user([{"type": "tool_result", "tool_use_id": "c", "content": "7"}]),
                assistant("A"),
            ]
        },
        CALLED_BY_ID,
    ),
    "items": (
        {
            "input": [
                user([{"type": "input_text", "text": "Q"}]),
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]},
                {"type": "function_call", "call_id": "c", **AS_TEXT},
                {"type": "function_call_output", "call_id": "c", "output": "7"},
                assistant("A", type="message"),
            ]
        },
        CALLED_BY_ID,
    ),
    "contents": (
        {"contents": [{"role": role, "parts": [{"text": text}]} for role, text in (("user", "Q"), ("model", "A"))]},
        PAIR,
    ),
    "a list for each field": ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, PAIR),
    "exchanges": (
        {"conversation": [{"system": "S", "input": "Q", "output": "A"}, {"human": "Q2", "assistant": "A2"}]},
        [SYSTEM, *TWICE],
    ),
    "alternating text": ({"data": ["Q", "A", "Q2", "A2"]}, TWICE),
    "alpaca": (
        {"instruction": "Q", "input": "I", "output": "A", "text": "x", "prompt": "x"},
        [user("Q\n\nI"), PAIR[1]],
    ),
    "alpaca with history": (
        {"instruction": "Q2", "input": float("nan"), "output": "A2", "system": "S", "history": [["Q", "A"]]},
        [SYSTEM, *TWICE],
    ),
    "dolly": ({"instruction": "Q", "context": "C", "response": "A"}, [user("Q\n\nC"), PAIR[1]]),
    "prompt and completion": ({"PROMPT": "Q", "Completion ": "A"}, PAIR),
    "both as lists": ({"prompt": TWICE[:3], "completion": TWICE[3:]}, LAST_ONLY),
    "preference": ({"prompt": "Q", "chosen": PAIR, "rejected": [user("Q"), assistant("B")]}, PAIR),
    "input and output": ({"input": "Q", "output": "A"}, PAIR),
    "user as an id": ({"user": "u1", "System Prompt": "S", "query": "Q", "reply": "A"}, [SYSTEM, *PAIR]),
    "worked solution": ({"problem": "Q", "answer": "7", "solution": "A"}, PAIR),
    "any of several answers": ({"question": "Q", "answers": {"text": ["A", "B"], "answer_start": [0, 1]}}, PAIR),
    "zero": ({"question": "Q", "answer": 0}, [user("Q"), assistant("0")]),
    "JSON stays text": (
        {"prompt": '{"a":1}', "response": '{"error":{"b":2}}'},
        [user('{"a":1}'), assistant('{"error":{"b":2}}')],
    ),
    "turns": ({"turns": ["Q", "Q2"], "reference": ["A", "A2"]}, [user("Q"), user("Q2")]),
    "turns beside their origin": ({"turns": ["Q"], "origin": {"model": "m", "prompt": "P"}}, [user("Q")]),
    "prompt alone": ({"prompt": "Q", "max_output_tokens": "20"}, [user("Q")]),
    "bare text": ("Q", [user("Q")]),
    "blank answer": ({"question": "Q", "answer": None}, [user("Q")]),
    "log": ({"request": REQUEST, "response": reply(reasoning_content="R")}, THOUGHT),
    "log as text": ({"request_body": json.dumps(REQUEST), "response_body": json.dumps(reply())}, PAIR),
    "batch log": (
        {"request": {"body": REQUEST}, "response": {"status_code": 200, "body": reply()}, "error": None},
        PAIR,
    ),
    "batch input": ({"custom_id": "1", "method": "POST", "body": REQUEST}, [user("Q")]),
    "flat log": ({**REQUEST, **reply()}, PAIR),
    "log with history": ({"request": {"messages": TWICE[:3]}, "response": reply(content="A2")}, LAST_ONLY),
    "completions log": ({"request": {"prompt": "Q"}, "response": {"choices": [{"text": "A"}]}}, PAIR),
    "responses log": (
        {
            "request": {"instructions": "S", "input": "Q"},
            "response": {"output": [assistant([{"type": "output_text", "text": "A"}])]},
        },
        [SYSTEM, *PAIR],
    ),
    "streamed call": (
        {
            "request": REQUEST,
            "response": stream(
                {"tool_calls": [{"index": 0, "function": {"name": "f", "arguments": '{"z": 1,'}}]},
                {"tool_calls": [{"index": 0, "function": {"arguments": ' "a": null}'}}]},
            ),
        },
        CALLED[:2],
    ),
    "events": (
        {
            "request": REQUEST,
            "response": "".join(f"data: {json.dumps(e)}\n\n" for e in stream({"content": "A"}, {"content": "2"}))
            + "data: [DONE]",
        },
        [user("Q"), assistant("A2")],
    ),
}
MEDIA = "image, audio or video"
DROPS = [
    ({"messages": [user([{"type": "input_audio", "input_audio": {"data": "x"}}]), PAIR[1]]}, MEDIA),
    ({"messages": [user("Q", images=["x"]), PAIR[1]]}, MEDIA),
    ({"messages": PAIR, "Images": ["a.png"]}, MEDIA),
    ({"question": "Q", "answer": "A", "photo": {"bytes": b"x", "path": None}}, MEDIA),
    (sharegpt(("human", "<image>\nWhat is it?"), ("gpt", "A")), MEDIA),
    ({"question": "Who speaks?<audio>", "answer": "A"}, MEDIA),
    ({"messages": [user([{"type": "file", "file": {"file_id": "x"}}])]}, "content that is not text"),
    ({"request": REQUEST, "response": reply("length")}, "answer cut off"),
    ({"request": REQUEST, "response": stream({"content": "A"})[:1]}, "answer cut off"),
    ({"request": REQUEST, "response": {"error": {"message": "busy"}}}, "failed request"),
    ({"request": REQUEST, "status": 502, "response": "Bad Gateway"}, "failed request"),
    ({"messages": [user("Q"), assistant("", tool_calls=[{"name": "f", "arguments": "{cut"}])]}, "malformed tool call"),
    ({"messages": PAIR, "tools": "search"}, "malformed tools"),
    ({"messages": "[{'role': 'user'}\n {'role': 'assistant'}]"}, "malformed message"),
    ({"prompt": "P", "question": "Q", "answer": "A"}, "ambiguous columns"),
    ({"question": "Q", "response": "A", "answer": "B"}, "ambiguous columns"),
    ({"question": "Q", "Best Answer": "A"}, "ambiguous columns"),
    ({"question": "Q", "choices": ["x", "y"], "answer": 1}, "ambiguous columns"),
    ({"input_ids": [1, 2]}, "tokens without a mask"),
    ({"input_ids": [1, 2], "loss_mask": [1]}, "malformed tokens"),
    ({"input_ids": [1, 2**31], "loss_mask": [0, 1]}, "malformed tokens"),
    ({"input_ids": [1, 2], "labels": [7, 8]}, "malformed tokens"),
    ({"input_ids": [1, 2], "labels": [-100, -100]}, "no answer"),
    ({"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1], "position_ids": [0, 1, 0]}, "packed tokens"),
]


@pytest.mark.parametrize("name", FORMATS)
def test_a_shape_is_recognised(name):
    row, expected = FORMATS[name]
    assert convert(row).messages == expected


@pytest.mark.parametrize(("row", "reason"), DROPS)
def test_a_row_is_dropped_for_its_reason(row, reason):
    with pytest.raises(InvalidRow) as raised:
        convert(row)
    assert raised.value.reason == reason


@pytest.mark.parametrize("text", ["Explain docker run <image>", "Fix:\n<video>\n</video>", "Is the <audio> tag old?"])
def test_text_about_media_is_text(text):
    assert convert({"question": text, "answer": "A", "images": [], "audio": None}).messages[0] == user(text)


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7, 8], "loss_mask": [False, False, True, True]},
        {"input_ids": "[5, 6, 7, 8]", "labels": "[-100, -100, 7, 8]", "prompt": "Q"},
        {"input_ids": [5, 6, 7, 8], "labels": [-100, 7, 8, -100]},
        {"input_ids": [[0, 5, 6, 7, 8]], "attention_mask": [[0, 1, 1, 1, 1]], "assistant_masks": [[0, 0, 0, 1, 1]]},
        {"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]},
        {"prompt_ids": [5, 6], "completion_ids": [7, 8]},
    ],
)
def test_tokenized_rows(row):
    made, other = convert(row), convert({"input_ids": [5, 6, 9], "loss_mask": [0, 0, 1]})
    assert (made.messages, made.input_ids, made.loss_mask) == ([], [5, 6, 7, 8], [0, 0, 1, 1])
    assert made.split == other.split
    assert made.key != other.key


def test_tools_take_the_served_envelope_and_keep_the_order_of_their_schema():
    schema = {"type": "object", "properties": {"z": {"default": None}, "a": {}}}
    function = {"name": "f", "description": "d", "parameters": schema}
    served = [{"type": "function", "function": function}]
    spellings = [
        served,
        json.dumps([function]),
        [{"function": {"strict": None, **dict(reversed(function.items()))}, "type": "function"}],
        [{"input_schema": schema, "description": "d", "name": "f"}],
    ]
    made = [convert({"messages": PAIR, "tools": tools}) for tools in spellings]
    assert {json.dumps(row.tools) for row in made} == {json.dumps(served)}
    schema["properties"] = dict(reversed(schema["properties"].items()))
    assert convert({"messages": PAIR, "tools": served}).key != made[0].key


def test_columns_name_nested_fields_and_settle_doubts():
    assert convert({"a": {"b": PAIR}}, messages="a.b").messages == PAIR
    row = {"prompt": "S", "question": "Q", "x": "A", "answer": "B", "n": 3}
    made = convert(row, system="prompt", user="question", assistant="x", id="n")
    assert (made.id, made.messages) == ("3", [SYSTEM, *PAIR])
    doubtful = {"question": "Q", "Best Answer": "A"}
    assert convert(doubtful, user="question").messages == [user("Q")]
    assert FormatDetector(Columns(), prompts_only=True).conversation(doubtful).messages == [user("Q")]


WORDS = st.sampled_from(
    ["user", "assistant", "tool", "text", "function_call", "reasoning", "tool_result", "", "{", "[1]"]
)
KEYS = ["role", "content", "type", "text", "tool_calls", "function", "name", "arguments", "tools", "choices", "delta"]
KEYS += ["message", "body", "request", "response", "messages", "prompt", "history", "input_ids", "labels", "output"]
VALUES = st.recursive(
    st.none() | st.integers(-1, 2) | WORDS | st.sampled_from([PAIR, user("Q"), REQUEST, reply(), float("inf")]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(KEYS + list(columns.SYSTEMS[:1])), VALUES, max_size=3), VALUES)
def test_any_row_is_either_dropped_or_plain(row, turn):
    for candidate in (row, {**REQUEST, **row}, {"messages": [user("Q"), turn]}, {"request": REQUEST, "response": turn}):
        with suppress(InvalidRow):
            made = convert(candidate)
            assert 0 <= made.split < 1
            assert all(isinstance(message["content"], str) for message in made.messages)


def test_the_shortcut_for_plain_rows_changes_no_result(monkeypatch):
    names = ["prompt", "instruction", "input", "context", "output", "answer", "system", "messages", "conversations"]
    names += ["type", "metadata", "request", "user", "text", "final_answer", "finish_reason", "image", "tools", "id"]
    names += ["article", "schema"]
    values = [
        "Q",
        "It is so.",
        "Q2",
        "A",
        " ",
        "TOOL",
        "stop",
        "length",
        "[REDACTED]",
        "A<|im_end|>",
        "<image>",
        7,
        ["A", "B"],
        {"a": 1},
    ]
    values += [PAIR, PAIR, [SYSTEM, *TWICE], PAIR[:1], REQUEST, json.dumps(reply()), {"finish_reason": "length"}]
    rng = random.Random(0)
    rows = [
        {name: rng.choice(values[: rng.choice([3, 99])]) for name in rng.sample(names, rng.randint(1, 4))}
        for _ in range(4000)
    ]

    def outcome(row):
        try:
            return convert(row, **({"user": "text", "assistant": "output"} if "text" in row else {}))
        except InvalidRow as problem:
            return problem.reason

    with_shortcut = list(map(outcome, rows))
    monkeypatch.setattr(detect, "plain_messages", lambda fields, named: None)
    for row, expected in zip(rows, with_shortcut, strict=True):
        assert outcome(row) == expected, row
