"""Rows in the shapes of published datasets, chat apps and tracers. Each is read whole, or refused for its cause."""

import json

import pytest
import yaml

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.detect import FormatDetector
from hs_assets.recipe.data import Columns
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.reading import assistant, jsonl, read, user

SYSTEM = {"role": "system", "content": "S"}
PAIR = [user("Q"), assistant("A")]
WORSE = [user("Q"), assistant("B")]
TWICE = [*PAIR, user("Q2"), assistant("A2")]
LAST_ONLY = [user("Q"), assistant("A", train=False), *TWICE[2:]]
SO = [user("Q"), assistant("It is so.")]
ASKED = [user("Say how deep it is."), assistant("A")]
BRIEF = SYSTEM | {"content": "Be brief."}
THOUGHT = [user("Q"), assistant("A", reasoning_content="R")]
FUNCTION = {"name": "f", "arguments": {"x": 1}}
CALL = {"type": "function", "function": FUNCTION}
CALLED = [user("Q"), assistant("", tool_calls=[CALL])]
TRANSCRIPT = "\n\nHuman: Q\n\nAssistant: "
REQUEST = {"model": "m", "messages": [user("Q")]}
REPLY = {"choices": [{"message": assistant("A"), "finish_reason": "stop"}]}
THINKING = {"type": "thinking", "thinking": "R"}
TEXT = {"type": "text", "text": "A"}


def convert(row, **named):
    return FormatDetector(Columns(**named)).conversation(row)


def answered(content, **fields):
    return {"messages": [user("Q"), assistant(content, **fields)]}


def span(*answers, prompt="Q"):
    return {"attributes": {"gen_ai.prompt": [user(prompt)], "gen_ai.completion": list(answers)}}


def stream(*contents):
    events = [{"choices": [{"delta": {"content": content}}]} for content in contents]
    return [*events, {"choices": [{"delta": {}, "finish_reason": "stop"}]}]


def item(text, **fields):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}], **fields}


def responded(*output, asked="Q"):
    return {"request": {"model": "m", "input": asked}, "response": {"object": "response", "output": list(output)}}


def delta(index, text):
    return {"type": "response.output_text.delta", "output_index": index, "delta": text}


JOINED = [user("Q"), assistant("A\nB")]
SHAPES = {
    "two output messages": (responded(item("A", phase="commentary"), item("B", phase="final_answer")), JOINED),
    "two without a type": (responded(assistant("A"), assistant("B")), JOINED),
    "two in a column": ({"input": "Q", "output": [item("A"), item("B")]}, JOINED),
    "two as deltas": (
        responded() | {"response": [delta(0, "A"), delta(1, "B"), delta(1, "C"), {"type": "response.completed"}]},
        [user("Q"), assistant("A\nBC")],
    ),
    "two before a call": (
        responded(item("A"), item("B"), {"type": "function_call", **FUNCTION}),
        [user("Q"), assistant("A\nB", tool_calls=[CALL])],
    ),
    "two that a later request repeats": (
        responded(item("A2"), asked=[user("Q"), item("A"), item("B"), user("Q2")]),
        [user("Q"), assistant("A\nB", train=False), *TWICE[2:]],
    ),
    "two turns that are no items": ({"messages": [*PAIR, assistant("B", id=1)]}, [*PAIR, assistant("B")]),
    "a pair of transcripts": ({"rejected": TRANSCRIPT + "B", "chosen": TRANSCRIPT + "A"}, PAIR),
    "a pair as pandas prints it": ({"prompt": "Q", "chosen": repr(PAIR), "rejected": repr(WORSE)}, PAIR),
    "a pair beside the rejected turns": ({"messages": WORSE, "chosen": PAIR, "rejected": WORSE}, PAIR),
    "a pair of texts beside them": ({"messages": WORSE, "chosen": "A", "rejected": "B"}, PAIR),
    "a pair without its system turn": ({"prompt": [SYSTEM, user("Q")], "chosen": PAIR}, [SYSTEM, *PAIR]),
    "a pair without its history": ({"prompt": "Q2", "history": PAIR, "chosen": TWICE[2:]}, LAST_ONLY),
    "a chosen response": ({"messages": [user("Q")], "rejected_response": "B", "chosen_response": "A"}, PAIR),
    "an answer with its header": ({"prompt": "<|user|>\nQ</s>\n", "chosen": "<|assistant|>\nA</s>\n"}, PAIR),
    "an undesirable completion": ({"prompt": "Q", "completion": "B", "label": "False"}, [user("Q")]),
    "an undesirable last turn": ({"messages": TWICE, "label": False}, LAST_ONLY[:3]),
    "a desirable completion": ({"prompt": "Q", "completion": "A", "label": True}, PAIR),
    "another kind of label": ({"question": "Q", "answer": "A", "label": False}, PAIR),
    "ranked answers": ({"prompt": "Q", "answers": [{"answer": "B", "rank": 2}, {"answer": "A", "rank": 1}]}, PAIR),
    "scored answers": ({"question": "Q", "answers": {"text": ["B", "A"], "score": [1, 9]}}, PAIR),
    "answers with their models": ({"question": "Q", "responses": [{"model": "m", "response": "A"}]}, PAIR),
    "answers in a cell": ({"question": "Q", "answers": "['A', 'B']"}, PAIR),
    "no answers": ({"question": "Q", "answers": {"text": [], "answer_start": []}}, [user("Q")]),
    "an answer that has a type": (
        {"prompt": "Q", "output": {"type": "depth", "value": 4, "unit": "m"}},
        [user("Q"), assistant('{"type": "depth", "value": 4, "unit": "m"}')],
    ),
    "a chain of thought": ({"Question": "Q", "Complex_CoT": "R", "Response": "A"}, THOUGHT),
    "one that the answer repeats": ({"question": "Q", "cot": "A", "answer": "A"}, PAIR),
    "steps of reasoning": ({"question": "Q", "reasoning": ["R"], "answer": "A"}, THOUGHT),
    "reasoning in tags": ({"question": "Q", "reasoning": "<think>\nR\n</think>", "answer": "A"}, THOUGHT),
    "a message as columns": ({"input": "Q", "content": "A", "reasoning_content": "R"}, THOUGHT),
    "reasoning as a field and a part": (answered([THINKING, TEXT], reasoning_content="R"), THOUGHT),
    "reasoning in camel case": (answered("A", reasoningContent="R"), THOUGHT),
    "a gateway's reasoning": (answered("A", thinking_blocks=[THINKING]), THOUGHT),
    "reasoning as HTML": (
        answered('<details type="reasoning" done="true">\n<summary>Done</summary>\n> R\n</details>\nA', id="2"),
        THOUGHT,
    ),
    "a turn that is a thought": ({"messages": [user("Q"), assistant("R", isThought=True), PAIR[1]]}, THOUGHT),
    "calls as answers": ({"query": "Q", "answers": json.dumps([FUNCTION]), "tools": [{"name": "f"}]}, CALLED),
    "calls in a column": ({"prompt": "Q", "response": "", "tool_calls": [CALL]}, CALLED),
    "calls in camel case": (answered("", toolCalls=[CALL]), CALLED),
    "arguments under another name": (answered("", tool_calls=[{"name": "f", "params": {"x": 1}}]), CALLED),
    "a result under its own name": (
        {"messages": [*CALLED, {"role": "tool", "result": "7"}]},
        [*CALLED, {"role": "tool", "content": "7"}],
    ),
    "an exchange": ({"conversation": [{"human": "Q", "reasoning": "R", "completion": "A"}]}, THOUGHT),
    "an exchange with an input": (
        {"conversation": [{"instruction": "Q", "input": "I", "output": "A"}]},
        [user("Q\n\nI"), PAIR[1]],
    ),
    "roles and texts": ({"conversations": [["Human", "Q"], ["gpt", "A"]]}, PAIR),
    "a history with the prompt": ({"history": TWICE[:3], "query": "Q2", "response": "A2"}, TWICE),
    "a history with the answer": ({"history": TWICE, "query": "Q2", "response": "A2"}, TWICE),
    "a history as the context": ({"context": PAIR, "question": "Q2", "answer": "A2"}, TWICE),
    "a history in a request": ({"request": {"chat_history": PAIR, "message": "Q2"}, "response": "A2"}, LAST_ONLY),
    "retrieved texts": ({"question": "Q", "contexts": ["C"], "answer": "A"}, [user("Q\n\nC"), PAIR[1]]),
    "an article": ({"article": "It is so.", "question": "Q", "answer": "A"}, [user("Q\n\nIt is so."), PAIR[1]]),
    "an article that answers": ({"instruction": "Q", "article": "It is so.", "output": "It is so."}, SO),
    "a schema": ({"question": "Q", "schema": "TABLE t", "answer": "A"}, [user("Q\n\nTABLE t"), PAIR[1]]),
    "a schema's version": ({"question": "Q", "schema": "v2", "answer": "A"}, PAIR),
    "an article without an answer": ({"question": "Q", "article": "It is so."}, [user("Q\n\nIt is so.")]),
    "a schema without an answer": ({"prompt": "Q", "schema": "TABLE t"}, [user("Q\n\nTABLE t")]),
    "a schema without spaces": ({"prompt": "Q", "schema": ["t(a,b)"]}, [user("Q\n\nt(a,b)")]),
    "a schema that the prompt spells out": (
        {"prompt": 'Fill {\n "depth": "int"\n}', "schema": {"depth": "int", "width": None}},
        [user('Fill {\n "depth": "int"\n}')],
    ),
    **{
        f"a schema of {schema} as metadata": ({"question": "Q", "schema": schema}, [user("Q")])
        for schema in (
            *(2, "v2", "alpaca v1", "chat format", "https://example.com/qa.json", '{"name": "qa", "version": 2}'),
            *({"name": "qa", "version": 2}, {"$ref": "qa.json"}, {"question": "string"}, ["id", "question"]),
            {"fields": [{"name": "question", "type": "string"}]},
        )
    },
    "an article's address": ({"question": "Q", "article": {"id": 7, "url": "a.html"}, "answer": "A"}, PAIR),
    "a template's inputs": ({"prompt": "On sea tides", "inputs": {"topic": "sea tides"}}, [user("On sea tides")]),
    "a log's schema": ({"request": {"model": "m", "prompt": "Q"}, "response": REPLY, "schema": "TABLE t"}, PAIR),
    "documents": ({"question": "Q", "documents": ["b c", "d"], "answer": "A"}, [user("Q\n\nb c\nd"), PAIR[1]]),
    "an instruction's text": ({"instruction": "Q", "text": "b c", "output": "A"}, [user("Q\n\nb c"), PAIR[1]]),
    "an instruction's inputs": ({"instruction": "Q", "inputs": "b c", "output": "A"}, [user("Q\n\nb c"), PAIR[1]]),
    "the whole example as a text": ({"instruction": "Q", "output": "A", "text": "### Task: Q ### Reply: A"}, PAIR),
    **{
        f"an input of {empty}": ({"instruction": "Q", "input": empty, "output": "A"}, PAIR)
        for empty in ("nan", "NULL", "<noinput>", "<No input>")
    },
    **{
        f"turns beside {name}": ({"messages": ASKED, **column}, ASKED)
        for name, column in {
            "their first prompt": {"instruction": "Say how deep it is."},
            "a copy in other case and spacing": {"prompt": "say how  deep it is.\n"},
            "a part of their prompt": {"problem": "how deep it is"},
            "their prompt in a template": {"prompt": "### Task: Say how deep it is. ### Reply:"},
            "their prompt as a list": {"prompt": ASKED[:1]},
            "Alpaca's columns": {"instruction": "Say how", "input": "deep it is.", "prompt": "Task: Say how\nInput:"},
            "a context that they quote": {"context": "how deep  it is"},
            "documents of which they quote one": {"documents": [{"text": "how deep it is"}, {"text": "It is wide."}]},
            "such documents as JSON in a cell": {"documents": '["how deep it is", "It is wide."]'},
            "an empty context": {"context": "<no input>"},
            "an application's state": {"context": {"page": "Account settings"}},
            "the name of their schema": {"schema": "chat v2"},
            "a prompt's name": {"prompt": "support-v2", "question": 7, "user": "Ann Lee"},
        }.items()
    },
    "an instruction that repeats the system prompt": (
        {"instruction": "Be brief.", "system": "Be brief.", "messages": ASKED},
        [BRIEF, *ASKED],
    ),
    "a history beside the turns": ({"history": PAIR, "messages": [SYSTEM, *TWICE[2:]]}, [SYSTEM, *TWICE]),
    "one that is called context": ({"context": PAIR, "messages": TWICE[2:]}, TWICE),
    "one that they repeat": ({"history": PAIR, "messages": TWICE}, TWICE),
    "stripped transcripts": ({"rejected": TRANSCRIPT[2:] + "B", "chosen": TRANSCRIPT[2:] + "A"}, PAIR),
    "a prompt that names a human": ({"prompt": "Human: Q", "response": "A"}, [user("Human: Q"), PAIR[1]]),
    "a log's own system": ({"system": "billing", "request": REQUEST, "response": REPLY}, PAIR),
    "a system prompt in camel case": ({"systemPrompt": "S", "messages": PAIR}, [SYSTEM, *PAIR]),
    "one beside an empty turn": ({"system": "S", "messages": [SYSTEM | {"content": ""}, *PAIR]}, [SYSTEM, *PAIR]),
    "one beside a later turn": (
        {"system": "T", "messages": [*PAIR, SYSTEM]},
        [SYSTEM | {"content": "T"}, *PAIR, SYSTEM],
    ),
    "one among the parameters": ({**REQUEST, "response": REPLY, "model_parameters": {"system": "S"}}, [SYSTEM, *PAIR]),
    "one branch of a tree": (
        {"messages": [user("Q", id="1", parentId=None), assistant("A", parentId="1", done=True)]},
        PAIR,
    ),
    "turns that all name their thread": ({"messages": [turn | {"parent_id": "t"} for turn in TWICE]}, TWICE),
    "streamed parts": ({"request": REQUEST, "response": stream([THINKING], [TEXT])}, THOUGHT),
    "llama.cpp": ({"request": {"prompt": "Q"}, "response": {"content": "A", "tokens_predicted": 1}}, PAIR),
    "a span's reasoning": (span({"role": "thinking", "content": "R"}, assistant("A")), THOUGHT),
    "a span's call": (span(assistant(""), assistant("", tool_calls=[CALL])), CALLED),
    "a span's choices": (span(assistant("A"), assistant("B")), PAIR),
    "a span's parts": (span(assistant("A"), prompt=json.dumps([TEXT | {"text": "Q"}])), PAIR),
}
DROPS = [
    ({"instruction": "Be brief.", "chosen": ASKED, "rejected": WORSE}, "ambiguous columns"),
    ({"conversation": ASKED, "question": "And how wide?", "answer": "B"}, "ambiguous columns"),
    ({"prompt": "Q", "response": "A", "tool_calls": [CALL]}, "malformed message"),
    ({"prompt": "Q", "response_a": "A", "response_b": "B"}, "ambiguous columns"),
    ({"messages": [user("Q", id=1), assistant("B", parentId=1), assistant("A", parentId=1)]}, "several branches"),
    (answered("It", parentId="1", done=False), "answer cut off"),
    ({"messages": [user("Q", attachments=[{"file_name": "a.txt"}]), PAIR[1]]}, "content that is not text"),
    (answered([{"type": "tool_use", "name": "f"}, {"type": "tool_result", "content": "7"}, TEXT]), "server-side tool"),
    (answered('<details type="tool_calls" done="true" name="f"></details>A', id="2"), "server-side tool"),
    (answered("A", toolInvocations=[{"toolName": "f", "result": 7}]), "malformed message"),
    (answered("A", function_calls="f(x=1)"), "malformed tool call"),
    ({"messages": [*CALLED, user("", tool_results=[{"result": "7"}]), PAIR[1]]}, "malformed message"),
    ({"messages": [{"user": "ann", "text": "Q"}, {"user": "bot", "text": "A"}]}, "malformed message"),
    ({"conversation": [{"user": "Q", "final_reply": "A"}]}, "malformed message"),
    ({"prompt": "Q", "chosen": repr(PAIR).replace("}, {", "}\n {")}, "malformed message"),
    ({"question": "Q", "answers": "{'text': array(['A'], dtype=object)}"}, "malformed message"),
    ({"question": "Q", "option1": "x", "option2": "y", "answer": "1"}, "ambiguous columns"),
    ({"question": "Q", "options": "a) x, b) y", "answer": "a"}, "ambiguous columns"),
    ({"request": REQUEST, "response": REPLY | {"search_results": [{"title": "t"}]}}, "server-side tool"),
    ({"request": {"model": "m", "prompt": "Q", "context": [1, 2]}, "response": "A"}, "history not in the log"),
    ({"request": {"prompt": "Q"}, "response": {"content": "It", "stop_type": "limit"}}, "answer cut off"),
    ({"inputs": "Q", "response": {"generated_text": "It", "details": {"finish_reason": "length"}}}, "answer cut off"),
]


@pytest.mark.parametrize("name", SHAPES)
def test_a_row_is_read_whole(name):
    row, expected = SHAPES[name]
    assert convert(row).messages == expected


@pytest.mark.parametrize(("row", "reason"), DROPS)
def test_a_row_that_cannot_be_read_whole_is_dropped(row, reason):
    with pytest.raises(InvalidRow) as raised:
        convert(row)
    assert raised.value.reason == reason


def test_naming_the_answer_overrules_its_label():
    assert convert({"prompt": "Q", "completion": "A", "label": False}, assistant="completion").messages == PAIR


@pytest.mark.parametrize("key", ["instruction", "instructions", "prompt", "question", "input", "preamble", "context"])
@pytest.mark.parametrize("more", [{}, {"tools": [{"name": "f"}]}], ids=["plain", "with tools"])
def test_a_prompt_that_the_turns_lack_is_refused_with_settings_that_work(tmp_path, key, more):
    row = {key: "Be brief.", "messages": ASKED, **more}
    with pytest.raises(UserError, match=f"'{key}' would be left out.*messages: messages}}.*messages, system: {key}}}"):
        read(jsonl(tmp_path, [row]))
    assert convert(row, messages="messages").messages == ASKED
    assert convert(row, messages="messages", system=key).messages == [BRIEF, *ASKED]
    assert convert(row, system=key).messages == [BRIEF, *ASKED]


@pytest.mark.parametrize(
    "row",
    [{"instruction": "Be brief.", "messages": [SYSTEM, *ASKED]}, {"prompt": [BRIEF, ASKED[0]], "messages": ASKED}],
)
def test_a_column_that_cannot_be_the_system_prompt_is_not_suggested_as_one(tmp_path, row):
    with pytest.raises(UserError, match="would be left out") as raised:
        read(jsonl(tmp_path, [row]))
    assert "system:" not in str(raised.value)


@pytest.mark.parametrize("answer", [{}, {"answer": "A"}], ids=["prompt", "answered"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("article", {"title": "Tides", "text": "It is so."}),
        ("article", [["It is so."]]),
        ("documents", [{"text": "It is so."}]),
        ("schema", {"type": "object", "properties": {"depth": {"type": "number"}}}),
        ("schema", {"harbours": ["name", "depth"]}),
        ("schema", [{"table": "harbours"}]),
        ("schema", {"name": "string", "id": "integer"}),
        ("schema", {"package": "str", "version": "str"}),
    ],
)
def test_a_context_that_is_an_object_is_refused_with_a_setting_that_works(tmp_path, key, value, answer):
    row = {"question": "Q", key: value, **answer}
    setting = "user: question, assistant: answer" if answer else "user: question"
    with pytest.raises(UserError, match=f"'{key}' would be left out.*`context`.*{{{setting}}}"):
        read(jsonl(tmp_path, [row]))
    assert convert(row, **yaml.safe_load(f"{{{setting}}}")).messages == PAIR[: 1 + len(answer)]


def test_an_article_that_may_be_the_answer_is_refused_with_settings_that_work(tmp_path):
    row = {"instruction": "Q", "article": "It is so."}
    with pytest.raises(UserError, match=r"`context`.*{user: instruction, assistant: article}.*{user: instruction}"):
        read(jsonl(tmp_path, [row]))
    assert convert(row, user="instruction", assistant="article").messages == SO
    assert convert(row, user="instruction").messages == [user("Q")]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("article", "The harbour is nine metres deep."),
        ("passage", "Say how deep it is. Nobody could."),
        ("contexts", ["The harbour is deep.", "It is wide."]),
        ("documents", [{"title": "Harbour", "text": "It is nine metres deep."}]),
        ("schema", "harbours(name,depth)"),
        ("schema", "harbours[name,depth]"),
        ("schema", "harbours{name,depth}\n"),
    ],
)
def test_a_context_that_the_turns_lack_is_refused_with_a_setting_that_works(tmp_path, key, value):
    row = {key: value, "messages": ASKED}
    with pytest.raises(UserError, match=f"'{key}' would be left out.*messages: messages}}"):
        read(jsonl(tmp_path, [row]))
    assert convert(row, messages="messages").messages == ASKED


def test_an_empty_list_of_tools_hides_no_functions():
    assert convert({"messages": PAIR, "tools": "[]", "functions": [{"name": "f"}]}).tools


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"prompt": "Q", "response": "B", "chosen": "A"}, "assistant: chosen"),
        ({"prompt": "Q", "response_0": "B", "response_1": "A", "better_response_id": 1}, "compares two answers"),
        ({"instruction": "S", "user": "Q", "assistant": "A"}, "system: instruction, user: user"),
        ({"inputs": {"question": "Q"}, "outputs": {"answer": "A"}}, "user: inputs.question, assistant: outputs.answer"),
        ({"question": "Q", "answer": "A", "context": {"title": ["t"]}}, "will then lack its context"),
        ({"question": "Q", "answer": "A", "options": ["x", "y"]}, "will then lack its choices"),
    ],
)
def test_the_advice_leads_to_the_right_turns(tmp_path, row, advice):
    with pytest.raises(UserError, match=advice):
        read(jsonl(tmp_path, [row]))
