"""Logs and datasets whose values are not what they seem: each is read for what it is, or dropped for its true cause."""

import json
import re
from pathlib import Path

import pytest
import yaml

from hs_assets.conversations.conversation import DropStats, InvalidRow, template_options_of
from hs_assets.conversations.formats.detect import FormatDetector
from hs_assets.recipe.data import Columns
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.reading import assistant, jsonl, read, source, user

FOLDER = Path(__file__).parent / "logged_rows"
DEEP = "It is four metres deep."
TIDE = "The tide table will say."
TWICE = [f"ua: {DEEP}"] * 2
CALLS = "ua: depth() [depth]"

# For each file: its rows, as their roles, their last answer and their tools; and the reasons for its drops.
FILES = {
    "already_rendered": (TWICE, {}),
    "already_rendered_text": (TWICE, {}),
    "batch_pair": ([f"ua: {DEEP}", "ua: Two metres."], {}),
    "calls_gemini": ([f"uata: {DEEP} [depth]"], {}),
    "cut_answers": ([], {"answer cut off": 3}),
    "effort_by_row": (TWICE, {}),
    "envelope_event_streams": (TWICE, {}),
    "envelope_gemini": (TWICE, {}),
    "envelope_one_message": (TWICE, {}),
    "expected_answer": (["u: Double 3.", "u: Halve 3.", "u: Double 4."], {}),
    "harmony_channels": ([f"uata: {DEEP}", "ua: Two metres."], {}),
    "harmony_other": ([f"ua: {DEEP}", "sua: Two metres."], {}),
    "log_bedrock_batch": (TWICE, {}),
    "log_builtin_tool": ([], {"server-side tool": 2}),
    "log_gemini": (TWICE, {}),
    "log_otel": (TWICE, {}),
    "log_sglang": (["9 ids, 3 trained"] * 2, {}),
    "missing_history": ([f"ua: {DEEP}"], {"history not in the log": 1}),
    "options_by_row": ([f"ua: {DEEP}", "ua: Two metres."], {}),
    "reasoning_before_call": ([f"uata: {DEEP} [depth]"], {}),
    "reasoning_switch": ([f"sua: <think>\n{TIDE}\n</think>\n\n{DEEP}", "sua: Two metres."], {}),
    "redacted_log": ([], {"content not logged": 1}),
    "redacted_thinking": ([f"ua: {DEEP}"], {}),
    "result_part": ([f"uata: {DEEP}"], {"duplicate": 1}),
    "rollouts": ([f"suata: {DEEP} [depth]"] * 2, {}),
    "stored_messages": ([f"ua: {DEEP}"], {}),
    "tags_already_there": ([f"suata: {DEEP}"], {}),
    "tools_elsewhere": ([CALLS, CALLS, f"s{CALLS}"], {}),
    "trace_spans": ([f"ua: {DEEP}"], {"not a model call": 2}),
    "trace_tools_as_turns": ([CALLS] * 2, {}),
    "turn_weights": ([f"uaua: {DEEP}"], {}),
}


def outline(row):
    if row.input_ids:
        return f"{len(row.input_ids)} ids, {sum(row.loss_mask)} trained"
    last = row.messages[-1]
    calls = "".join(f"{call['function']['name']}()" for call in last.get("tool_calls", ()))
    tools = "".join(f" [{tool['function']['name']}]" for tool in row.tools or ())
    return f"{''.join(message['role'][0] for message in row.messages)}: {last['content']}{calls}{tools}"


def rows_of(name):
    [path] = {FOLDER / name, FOLDER / f"{name}.jsonl"} & set(FOLDER.iterdir())
    stats = DropStats()
    rows = []
    try:
        rows.extend(source(path).conversations(stats))
    except UserError:
        assert not rows
    return rows, stats


def convert(row, **named):
    return FormatDetector(Columns(**named)).conversation(row)


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.iterdir()))
def test_a_file_gives_its_rows(name):
    rows, stats = rows_of(name)
    assert (list(map(outline, rows)), stats.dropped) == FILES[name]
    prompts = [turn["content"] for row in rows for turn in row.messages if turn["role"] == "user"]
    assert all(re.fullmatch(r"[\w .?]+", prompt) for prompt in prompts)


@pytest.mark.parametrize(
    ("name", "key", "values"),
    [
        ("reasoning_switch", "reasoning_content", []),
        ("harmony_channels", "reasoning_content", [TIDE, "Low tide is at six."]),
        ("harmony_other", "reasoning_content", [TIDE]),
        ("reasoning_before_call", "reasoning_content", [TIDE]),
        ("effort_by_row", "template_options", [{"reasoning_effort": "high"}] * 2),
        ("options_by_row", "template_options", [{"enable_thinking": False}] * 2),
        ("missing_history", "prefill", ["It is"]),
        ("turn_weights", "train", [False]),
        ("rollouts", "train", []),
    ],
)
def test_what_a_file_says_of_its_turns_is_kept(name, key, values):
    assert [turn[key] for row in rows_of(name)[0] for turn in row.messages if key in turn] == values


@pytest.mark.parametrize(
    ("name", "result"), [("result_part", "4 m"), ("harmony_channels", "4 m"), ("tags_already_there", '{"metres": 4}')]
)
def test_a_result_is_only_what_the_tool_returned(name, result):
    assert [turn["content"] for turn in rows_of(name)[0][0].messages if turn["role"] == "tool"] == [result]


def test_naming_the_columns_loses_nothing():
    rows = read(FOLDER / "rollouts.jsonl", columns={"messages": "responses_create_params.input"})[0]
    assert list(map(outline, rows)) == FILES["rollouts"][0]
    rows = read(FOLDER / "log_gemini.jsonl", columns={"user": "request", "assistant": "response"})[0]
    assert list(map(outline, rows)) == TWICE


PAIR = [user("Q"), assistant("A")]
REQUEST = {"model": "m", "messages": [user("Q")]}
REPLY = {"object": "chat.completion", "choices": [{"index": 0, "message": assistant("A"), "finish_reason": "stop"}]}
BLOCKS = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "A"}], "stop_reason": "end_turn"}
CONTENTS = {"contents": [{"role": "user", "parts": [{"text": "Q"}]}]}
CITED = [{"type": "text", "text": "It is", "citations": [{"cited_text": "x"}]}, {"type": "text", "text": "."}]
CHATML = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


def serialized(kind, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", kind], "kwargs": fields}


PAIRS = {
    "an SDK's repr": {
        "prompt": "Q",
        "response": "ChatCompletion(id='c', choices=[Choice(finish_reason='stop', index=0, "
        "message=ChatCompletionMessage(content='A', role='assistant', tool_calls=None))], usage=None)",
    },
    "HTTP messages": {
        "request": f"POST /v1/messages HTTP/1.1\r\nHost: h\r\n\r\n{json.dumps(REQUEST)}",
        "response": f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n\r\n{json.dumps(BLOCKS)}",
    },
    "headers beside the body": {"request": REQUEST, "response": {"headers": {"a": "b"}}, "response_body": REPLY},
    "a browser's archive": {
        "request": {"method": "POST", "postData": {"text": json.dumps(REQUEST)}},
        "response": {"status": 200, "content": {"text": json.dumps(REPLY)}},
    },
    "flattened columns": {"request.messages": [user("Q")], "response.choices": REPLY["choices"]},
    "a gateway's spend log": {"messages": {}, "response": REPLY, "proxy_server_request": {"body": REQUEST}},
    "Bedrock's invocation log": {"input": {"inputBodyJson": REQUEST}, "output": {"outputBodyJson": BLOCKS}},
    "a model's own format in it": {
        "input": {"inputBodyJson": {"prompt": CHATML}},
        "output": {"outputBodyJson": {"generation": "A", "stop_reason": "stop"}, "outputTokenCount": 1},
    },
    "a message beside its usage": {
        "input": {"contents": [{"parts": [{"text": "Q"}]}]},
        "output": {"content": {"role": "model", "parts": [{"text": "A"}]}, "finishReason": "STOP"},
    },
    "texts that a tracer has encoded": {"type": "GENERATION", "input": '"Q"', "output": '"A"'},
    "a printed message": {"prompt": "Q", "response": "content='A' additional_kwargs={} id='run 1'"},
    "parts as text": {"type": "GENERATION", "input": [user("Q")], "output": json.dumps(BLOCKS["content"])},
    "turns beside the right answer": {"prompt": [user("Q")], "completion": [assistant("A")], "answer": "7"},
    "a message under any name": {"llm_in": REQUEST, "llm_out": assistant("A")},
    "Ollama's stream": {
        "request": REQUEST,
        "response": [{"model": "m", "message": assistant(text), "done": not text} for text in ("A", "")],
    },
    "a rendered prompt as a turn": {"messages": [user(CHATML), assistant("A<|im_end|>")]},
    "a rendered prompt without its markers": {"input": "user\nQ\nassistant\n", "output": "A"},
    "an echoed prompt": {"prompt": CHATML, "generation": CHATML + "A"},
    "no reasoning": {"question": "Q", "reasoning": "N/A", "answer": "A"},
    "a user's id": {"user": "u1", "sent": REQUEST, "response": "A"},
    "a graded rollout": {"responses_create_params": {"input": "Q"}, "response": REPLY, "answer": "7", "reward": 1},
    "a judge's call": {"messages": [user("Q")], "response": REPLY, "judge": {"finish_reason": "length"}},
    "a nested conversation": {"rollout": {"messages": PAIR}, "answer": "7"},
    "a trajectory": {"instance_id": "i", "trajectory": PAIR},
    "steps": {"steps": [{"source": "user", "message": "Q"}, {"source": "agent", "message": "A"}]},
    "a conversation with its last response": {"messages": PAIR, "response": REPLY},
    "a wrapped text": {"request": REQUEST, "response": {"text": "A", "usage": {"output_tokens": 1}}},
    "Ollama": {"request": REQUEST, "response": {"message": assistant("A"), "done": True, "done_reason": "stop"}},
    "LangChain": {
        "run_type": "llm",
        "inputs": {"messages": [[serialized("HumanMessage", content="Q")]]},
        "outputs": {"generations": [[{"text": "A", "message": serialized("AIMessage", content="A")}]]},
    },
    "OpenInference": {
        "attributes": {
            "openinference.span.kind": "LLM",
            "llm.system": "openai",
            "llm.input_messages.0.message.role": "user",
            "llm.input_messages.0.message.content": "Q",
            "llm.output_messages.0.message.role": "assistant",
            "llm.output_messages.0.message.contents.0.message_content.type": "text",
            "llm.output_messages.0.message.contents.0.message_content.text": "A",
        }
    },
    "numbered attributes": {
        "attributes": {
            "gen_ai.prompt.0.role": "user",
            "gen_ai.prompt.0.content": "Q",
            "gen_ai.completion.0.content": "A",
        }
    },
    "span events": {
        "attributes": {"gen_ai.operation.name": "chat"},
        "events": [
            {"name": "gen_ai.user.message", "attributes": {"content": '[{"text": "Q"}]'}},
            {"name": "gen_ai.choice", "attributes": {"message": '[{"text": "A"}]', "finish_reason": "end_turn"}},
        ],
    },
    "a span's data": {"span_data": {"type": "generation", "input": [user("Q")], "output": [assistant("A")]}},
    "a tool that was only offered": {"request": REQUEST | {"tools": [{"type": "web_search"}]}, "response": REPLY},
    "a switch on a turn": {"messages": [user("Q"), assistant("A", thinking=True)]},
    "a decoded end of turn": {"prompt": "Q", "completion": "A<|eot_id|>"},
    "text options of the Responses API": {
        "request": {"model": "m", "input": "Q", "text": {"verbosity": "low"}},
        "response": {"object": "response", "status": "completed", "output": [assistant("A", type="message")]},
    },
    "a body as nginx escapes it": {"request_body": REQUEST, "response_body": json.dumps(REPLY).replace('"', r"\x22")},
    "several choices as turns": {
        "type": "GENERATION",
        "input": [user("Q")],
        "output": [assistant("A"), assistant("B")],
    },
    "an agent's exit note": {"messages": [*PAIR, {"role": "exit", "content": "Submitted"}]},
    "a tracer's wrapper around a text": {"run_type": "llm", "inputs": REQUEST, "outputs": {"output": "A"}},
    "repeated columns": {"request_payload": [json.dumps(REQUEST)], "response_payload": [json.dumps(REPLY)]},
    "decoded padding": {"prompt": "<|endoftext|>" * 9 + CHATML, "response": "A<|im_end|>" + "<|endoftext|>" * 40},
    "open reasoning without the markers": {"input": "user\nQ\nassistant\n<think>\n", "output": "A"},
    "a dataset's own type column": {"type": "tool", "input": "Q", "output": "A"},
    "choices as texts": {"request": REQUEST | {"n": 2}, "response": ["A", " B"]},
    "a batch's row with an empty status": {"request": CONTENTS, "status": "", "processed_time": "t", "response": "A"},
    "a traced application": {"trace_id": "t", "span_id": "s", "prompt": "Q", "response": "A"},
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_call_is_found_by_its_shape(name):
    made = convert(PAIRS[name])
    turns = [{key: turn[key] for key in turn if key != "name"} for turn in made.messages]
    assert (turns, made.tools) == (PAIR, None)


@pytest.mark.parametrize(
    "answer",
    [
        {"role": "admin", "content": "x"},
        {"type": "user", "name": "x"},
        {"type": "TOOL", "input": "x", "output": "y"},
        {"type": "ping"},
        {"choices": ["a", "b"]},
        {"choices": [{"label": "a", "text": "x"}]},
        {"candidates": [{"name": "x", "content": "y"}]},
        {"status": 404, "error": "not found"},
        {"method": "GET", "headers": {"Accept": "*/*"}},
        {"tools": [{"name": "f", "description": "d"}], "reasoning": "off"},
        {"content": "x", "text": "y"},
        [{"key": "a", "value": 1}],
        ["It", " is"],
        {"data": [{"url": "u"}], "results": [{"flagged": True}]},
    ],
)
def test_an_answer_that_really_is_json_is_kept(answer):
    text = json.dumps(answer)
    for row in (
        {"prompt": "Q", "response": text},
        {"messages": [user("Q"), assistant(text)]},
        {"request": REQUEST, "response": text},
        {"request": REQUEST, "response": {"choices": [{"message": assistant(text)}]}},
        {"type": "GENERATION", "input": [user("Q")], "output": text},
    ):
        made = convert(row)
        assert (made.messages, made.tools) == ([user("Q"), assistant(text)], None), row


def finished(obj, **out):
    return {"obj": obj, "out": out | {"meta_info": {"finish_reason": {"type": "stop"}, "completion_tokens": 2}}}


DROPS = [
    ({"request": REQUEST, "response": json.dumps(REPLY)[:70]}, "truncated by the logger"),
    ({"type": "GENERATION", "input": json.dumps(REQUEST)[:-4], "output": "A"}, "truncated by the logger"),
    ({"request": REQUEST, "response": "It is... [truncated 90 chars]"}, "truncated by the logger"),
    (finished({"input_ids": [1, "...", 2]}, output_ids=[3, 4]), "truncated by the logger"),
    (finished({"input_ids": [1, 2]}, output_ids=[4]), "truncated by the logger"),
    (finished({"rid": "r"}), "content not logged"),
    ({"request": REQUEST, "response": {"status": 200, "headers": {"a": "b"}}}, "content not logged"),
    ({"request": REQUEST, "response": "<openai.Stream object at 0x7f00>"}, "content not logged"),
    ({"call_type": "acompletion", "messages": "{}", "response": "{}"}, "content not logged"),
    (finished({"text": "<|image_pad|>", "input_ids": [1]}, output_ids=[3, 4]), "image, audio or video"),
    ({"request": REQUEST, "response": {"candidates": [{"finish_reason": 2}]}}, "answer cut off"),
    ({"request": REQUEST, "response": "<html><head><title>502 Bad Gateway</title>"}, "failed request"),
    ({"request": {"model": "m", "input": "Q"}, "response": {"object": "list", "data": [1]}}, "not a model call"),
    ({"type": "tool", "name": "f", "startTime": 1, "input": "x", "output": "y"}, "not a model call"),
    ({"prompt": "Q", "response": "A", "status": "truncated"}, "answer cut off"),
    ({"input": [user("Q")], "output": "A", "previous_response_id": "r"}, "history not in the log"),
    ({"attributes": {"gen_ai.input.messages": json.dumps(PAIR)[:-4]}}, "truncated by the logger"),
    ({"attributes": {"gen_ai.input.messages": f"<b>{json.dumps(PAIR)}</b>"}}, "malformed message"),
    ({"prompt": "Q", "status_code": 504, "response": "It timed out."}, "failed request"),
    ({"prompt": "[REDACTED]", "response": "A"}, "content not logged"),
    ({"name": "chat", "attributes": {"gen_ai.operation.name": "chat"}}, "content not logged"),
    ({"request": REQUEST, "response": {"said": "A", "usage": {"tokens": 1}}}, "unknown response format"),
    ({"request": REQUEST, "response": 'data: {"token": "A"}\n\n'}, "unknown response format"),
    ({"request": REQUEST, "response": json.dumps({"type": "error", "error": {"type": "busy"}})}, "failed request"),
    ({"params": REQUEST, "result": {"type": "expired"}}, "failed request"),
    ({"call_type": "acompletion", "status": "failure", "messages": [user("Q")], "response": {}}, "failed request"),
    ({"request": REQUEST, "response": {"promptFeedback": {"blockReason": "SAFETY"}}}, "failed request"),
    ({"request": REQUEST, "response": BLOCKS | {"stop_reason": "max_tokens"}}, "answer cut off"),
    ({"request": REQUEST, "response": {"candidates": [{"finishReason": "MAX_TOKENS"}]}}, "answer cut off"),
    ({"request": REQUEST | {"cachedContent": "c"}, "response": REPLY}, "history not in the log"),
    ({"request": {"input": [{"type": "function_call_output", "output": "7"}]}}, "history not in the log"),
    ({"messages": [user("Q"), assistant([{"type": "server_tool_use", "name": "web"}])]}, "server-side tool"),
    ({"messages": [user("Q"), assistant("1", channel="analysis", recipient="python")]}, "server-side tool"),
    ({"run_type": "chain", "inputs": {"messages": [user("Q")]}, "outputs": {"output": "A"}}, "not a model call"),
    ({"name": "GET /", "traceId": "t", "attributes": {"http.method": "GET"}}, "not a model call"),
    ({"custom_id": "1", "response": {"body": REPLY}}, "response without its request"),
    ({"prompt": "<|turn|>user\nQ<|stop|><|turn|>assistant\n", "completion": "A"}, "already rendered"),
    ({"a": {"messages": PAIR}, "b": {"messages": [user("Q2")]}}, "unknown columns"),
    ({"request": REQUEST, "response": json.dumps({"detail": "Not Found"})}, "failed request"),
    ({"request": REQUEST, "response": [{"error": {"code": 429}}]}, "failed request"),
    ({"request": REQUEST, "response": "Slow down.", "http_status": "429 Too Many Requests"}, "failed request"),
    ({"request": REQUEST, "response": "Sorry.", "exception": "ReadTimeout"}, "failed request"),
    ({"prompt": "Q", "response": "It timed out.", "success": False, "error": "Timeout"}, "failed request"),
    ({"request": REQUEST, "response_body": json.dumps({"note": "Too large"})}, "unknown response format"),
    ({"request": {"model": "m", "prompt": "Q"}, "response": {"data": [{"url": "u"}]}}, "not a model call"),
    ({"request": {"model": "m", "input": "Q"}, "response": {"results": [{"flagged": False}]}}, "not a model call"),
    ({"request": {"model": "m", "input": "Q", "voice": "v"}, "response": "ID3\x00"}, "not a model call"),
    ({"url": "/v1/images/generations", "body": {"model": "m", "prompt": "Q"}}, "not a model call"),
    ({"path": "/v1/audio/transcriptions", "request": {"model": "m"}, "response": {"text": "A"}}, "not a model call"),
    ({"call_type": "amoderation", "messages": [user("Q")], "response": {"results": [1]}}, "not a model call"),
    ({"request": {"inputText": "Q"}, "response": {"embedding": [1]}}, "not a model call"),
    ({"request": {"inputText": "Q"}, "response": {"results": [{"outputText": "A"}]}}, "unsupported API"),
    ({"modelInput": {"inputText": "Q"}, "modelOutput": {"results": [{"outputText": "A"}]}}, "unsupported API"),
    ({"request": {"model": "m", "prompt": ["Q", "R"]}}, "several prompts in one request"),
    ({"request": {"model": "m", "prompt": [[1], [2]]}, "response": REPLY}, "several prompts in one request"),
    ({"request": CONTENTS, "status": "Quota used up.", "processed_time": "2026-03-02"}, "failed request"),
    ({"request": CONTENTS, "status": 'Bad Request: {"error": {"code": 400}}', "response": {}}, "failed request"),
    ({"request": CONTENTS, "status": {"code": 3, "message": "No such role"}}, "failed request"),
    ({"key": "k", "request": CONTENTS, "status": '{"code": 8, "message": "Quota"}'}, "failed request"),
    ({"type": "GENERATION", "input": [user("Q")], "output": ["red", "green"]}, "unknown response format"),
    ({"request": REQUEST, "response": "H4sIAAAAAAAAA6tWSs7Iz0xOLVay"}, "unknown response format"),
    ({"request": REQUEST, "response": "-"}, "content not logged"),
    ({"request": REQUEST, "response": "s3://bucket/1"}, "content not logged"),
    ({"request": REQUEST, "response": BLOCKS | {"amazon-bedrock-guardrailAction": "INTERVENED"}}, "answer cut off"),
    ({"request": REQUEST, "response": {"candidates": [{"finishReason": "OTHER"}]}}, "answer cut off"),
    (
        {"request": {"text": CHATML}, "response": [{"text": "A", "meta_info": {"finish_reason": None}}]},
        "answer cut off",
    ),
    ({"request": {"prompt": {"id": "pmpt_1"}, "input": "Q"}, "response": REPLY}, "history not in the log"),
    ({"schemaType": "ModelInvocationLog", "input": {"inputBodyS3Path": "s3://b/k"}}, "content not logged"),
    ({"schemaType": "ModelInvocationLog", "output": {"outputBodyJson": {"embedding": [1]}}}, "not a model call"),
    ({"span_kind": "RETRIEVER", "attributes.input.value": "Q"}, "not a model call"),
    ({"messages": [user("@@@langfuseMedia:type=image/png|id=1@@@")]}, "image, audio or video"),
    ({"problem": "Q", "final_answer": "6"}, "ambiguous columns"),
]


@pytest.mark.parametrize(("row", "reason"), DROPS)
def test_a_row_is_dropped_for_its_true_cause(row, reason):
    with pytest.raises(InvalidRow) as raised:
        convert(row)
    assert raised.value.reason == reason


@pytest.mark.parametrize(
    "row",
    [
        {"request": {"messages": [user("Q"), assistant("It")]}, "response": BLOCKS | {"content": [{"text": " is"}]}},
        {"messages": [user("Q"), assistant("It", prefix=True)], "response": "It is"},
        {"prompt": CHATML + "It", "completion": " is"},
    ],
)
def test_a_prefill_starts_its_answer(row):
    assert convert(row).messages == [user("Q"), assistant("It is", prefill="It")]


def generated(*texts):
    reasons = [None] * (len(texts) - 1) + [{"type": "stop"}]
    return [{"text": text, "meta_info": {"finish_reason": reason}} for text, reason in zip(texts, reasons, strict=True)]


@pytest.mark.parametrize(
    "row",
    [
        {"request": {"text": CHATML}, "response": generated("It", "It i", "It is.")},
        {"request": {"text": CHATML}, "response": generated("It", " i", "s.")},
        {"type": "GENERATION", "input": [user("Q")], "output": ["", "It", " i", "s."]},
        {"run_type": "llm", "inputs": REQUEST, "outputs": {"output": ["It ", "is."]}},
        {"trace_id": "t", "input": "Q", "output": ["It", " is."]},
        {"request": REQUEST, "response": ["It", " is", "."]},
        {"messages": [user("Q"), assistant(CITED)]},
        {"type": "GENERATION", "input": [user("Q")], "output": CITED},
        {"request": REQUEST, "response": BLOCKS | {"content": [{"text": "It is", "citations": [1]}, {"text": "."}]}},
        {"request": REQUEST, "response": {"candidates": [{"content": {"parts": [{"text": "It i"}, {"text": "s."}]}}]}},
    ],
)
def test_the_pieces_of_an_answer_are_joined_as_they_were_written(row):
    assert convert(row).messages == [user("Q"), assistant("It is.")]


@pytest.mark.parametrize(("start", "end"), [("<|im_start|>", "<|im_end|>"), ("", "")])
def test_what_a_tool_adds_to_a_rendered_rollout_is_no_answer(start, end):
    prompt = f"{start}user\nQ{end}\n{start}assistant\n"
    rollout = f"Call{end}\n{start}user\nResult{end}\n{start}assistant\nA{end}"
    made = convert({"prompt": prompt, "response": rollout})
    assert made.messages == [user("Q"), assistant("Call"), user("Result"), assistant("A")]


def test_instructions_start_the_system_prompt():
    request = {"model": "m", "instructions": "S", "input": [{"role": "developer", "content": "D"}, user("Q")]}
    assert convert({"request": request, "response": REPLY}).messages == [{"role": "system", "content": "S\n\nD"}, *PAIR]
    flat = {"instructions": "S", "input": "Q", "output": [assistant("A")]}
    assert convert(flat).messages == [{"role": "system", "content": "S"}, *PAIR]


def test_any_json_may_answer_a_request_for_json():
    request = REQUEST | {"response_format": {"type": "json_object"}}
    for answer in ({"message": "Hello"}, '{"message": "Hello"}'):
        assert convert({"request": request, "response": answer}).messages[-1] == assistant('{"message": "Hello"}')


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "output": ["a", "b"]},
        {"type": "GENERATION", "input": [user("List them in JSON.")], "output": ["a", "b"]},
        {"type": "GENERATION", "input": [user("Q")], "output": ['["a', '", "b', '"]']},
    ],
)
def test_a_list_that_is_the_answer_stays_json(row):
    assert convert(row).messages[-1] == assistant('["a", "b"]')


@pytest.mark.parametrize("text", ["print(1)", '{"a": 1}', ""])
def test_a_custom_tool_is_a_function_of_one_text(text):
    tool = {"type": "custom", "name": "run", "format": {"type": "grammar", "syntax": "regex", "definition": ".*"}}
    call = {"type": "custom_tool_call", "call_id": "c", "name": "run", "input": text}
    turns = [user("Q"), call, {"type": "custom_tool_call_output", "call_id": "c", "output": "1"}]
    request = {"model": "m", "input": turns, "tools": [tool]}
    made = convert({"request": request, "response": {"status": "completed", "output": [call]}})
    assert outline(made) == "uata: run() [run]"
    assert [turn["tool_calls"][0]["function"]["arguments"] for turn in made.messages[1::2]] == [{"input": text}] * 2
    assert made.tools[0]["function"]["parameters"]["required"] == ["input"]
    assert made.tools[0]["function"]["description"].endswith("regex grammar:\n.*")


def test_a_span_may_have_its_tools_in_another_namespace():
    tool = {"llm.request.functions.0.name": "f", "llm.request.functions.0.parameters": '{"type": "object"}'}
    made = convert({"attributes": PAIRS["numbered attributes"]["attributes"] | tool})
    assert [tool["function"]["name"] for tool in made.tools] == ["f"]


def test_a_file_of_one_unusable_call_is_not_taken_for_two_rows(tmp_path):
    with pytest.raises(UserError, match="several prompts in one request"):
        read(jsonl(tmp_path, [{"request": {"model": "m", "prompt": ["Q", "R"]}, "response": REPLY}]))


def test_a_prefill_that_nothing_continues_is_no_answer():
    assert convert({"messages": [user("Q"), assistant("It")], "continue_final_message": True}).messages == [user("Q")]
    assert convert({"messages": [user("Q"), assistant("It", prefix=True)]}).messages == [user("Q")]
    assert convert({"text": "<|user|>\nQ<|assistant|>\nA"}).messages == PAIR


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        ({"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}}, {"enable_thinking": False}),
        ({"extra_body": {"chat_template_kwargs": {"thinking": True}}}, {"thinking": True}),
        ({"thinking": {"type": "enabled"}, "temperature": 0}, {}),
    ],
)
def test_each_api_sets_template_options(extra, options):
    assert template_options_of(convert({"request": REQUEST | extra, "response": REPLY}).messages) == options


def test_a_trace_gives_its_calls_and_not_its_own_output(tmp_path):
    steps = [{"type": "GENERATION", "input": [user("Q")], "output": "A"}, {"type": "TOOL", "input": "x", "output": "y"}]
    trace = {"id": "t", "input": "From the application", "output": "To the application", "observations": steps}
    for text in (json.dumps(trace), json.dumps(trace, indent=1), json.dumps({"data": [trace]}, indent=1)):
        rows, stats = read(jsonl(tmp_path, [text]))
        assert ([row.messages for row in rows], stats.dropped) == ([PAIR], {"not a model call": 1})


def test_a_named_column_is_opened_whatever_its_name():
    row = {"question": "Q", "reference_response": REPLY}
    assert convert(row, user="question", assistant="reference_response").messages == PAIR
    assert convert({"messages": [user("Q")], "reference_response": REPLY}).messages == [user("Q")]


def test_halves_that_use_the_same_names_are_joined(tmp_path):
    halves = [{"request_id": "r", "kind": kind, "body": body} for kind, body in (("in", REQUEST), ("out", REPLY))]
    assert [row.messages for row in read(jsonl(tmp_path, halves))[0]] == [PAIR]


def test_messages_that_are_log_records_of_their_own_are_joined_by_span(tmp_path):
    def record(span, name, body):
        return {"spanId": span, "attributes": {"event.name": f"gen_ai.{name}"}, "body": body}

    asked = [record(span, "user.message", {"content": f"Q{span}"}) for span in "12"]
    answered = [record(span, "choice", {"finish_reason": "stop", "message": {"content": span}}) for span in "21"]
    rows = read(jsonl(tmp_path, [{"logRecords": asked}, *answered]))[0]
    assert [row.messages for row in rows] == [[user(f"Q{span}"), assistant(span)] for span in "21"]


def test_vllm_logs_give_the_served_ids_and_name_what_they_lack(tmp_path):
    lines = [
        "INFO Request a details: prompt: 'x, prompt_token_ids: [9]', prompt_token_ids: [1, 2].",
        "INFO Received request cmpl-b-0: prompt: 'y', params: SamplingParams(n=1), prompt_token_ids: [1, 3].",
        "INFO Received request c: params: SamplingParams(n=1), lora_request: None.",
        "INFO Generated response cmpl-b: output: 'B', output_token_ids: [6], finish_reason: length",
        "DEBUG Generated response a details: output_token_ids: [4, 5]",
        "INFO Generated response a: output: '[tool_calls: f({})]', finish_reason: tool_calls",
        "INFO Generated response c: output: 'C', finish_reason: stop",
        f"DEBUG Request d JSON body: {json.dumps(REQUEST)}",
        "DEBUG Request resp_d_0 details: prompt: 'z', prompt_token_ids: [1, 7].",
        "DEBUG Generated response resp_d (streaming complete) details: output_token_ids: (8, 9)",
        "INFO Generated response resp_d (streaming complete): output: 'D', finish_reason: stop",
        "INFO Engine 000: Avg prompt throughput: 1.0 tokens/s",
    ]
    rows, stats = read(jsonl(tmp_path, lines, "vllm.log"), max_dropped=1)
    assert [(row.input_ids, row.loss_mask) for row in rows] == [
        ([1, 2, 4, 5], [0, 0, 1, 1]),
        ([1, 7, 8, 9], [0, 0, 1, 1]),
    ]
    assert stats.dropped == {"answer cut off": 1, "content not logged": 1, "not a model call": 2}


def test_a_suggested_columns_key_has_been_tried(tmp_path):
    rows = [{"recordId": f"r {n}", "event": "it ended", "said": f"Is it {n}?", "heard": "It is so."} for n in range(3)]
    with pytest.raises(UserError, match="for example") as raised:
        read(jsonl(tmp_path, rows))
    suggested = yaml.safe_load(str(raised.value).split("`")[-2])
    assert read(jsonl(tmp_path, rows), **suggested)[0][0].messages == [user("Is it 0?"), assistant("It is so.")]
    with pytest.raises(UserError, match="No choice of them that was tried gives a conversation"):
        read(jsonl(tmp_path, [{"rid": "r1", "event": "started", "said": "[REDACTED BY US]"}]))
