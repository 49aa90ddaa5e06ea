"""Published files, read as they are. The numbers of rows read are those in their SOURCES.md."""

import json

import pytest

from hs_assets.utils.errors import UserError
from hs_assets_tests.support.reading import read

MEDIA = "image, audio or video"
COLUMNS = {
    "truthfulqa.csv": {"user": "Question", "assistant": "Best Answer"},
    "mbpp.jsonl": {"user": "text", "assistant": "code"},
}
# Rows read, kept rows that have an answer, and drops.
FILES = {
    "fastchat_dummy_conversation.json": (500, 500, {}),
    "glaive_toolcall_en_demo.json": (300, 265, {"duplicate": 35}),
    "glaive_toolcall_zh_demo.json": (300, 257, {"duplicate": 43}),
    "gsm8k_test.parquet": (1319, 1319, {}),
    "japanese_mt_bench.jsonl": (80, 0, {}),
    "llamafactory_identity.json": (91, 91, {}),
    "mlx_prompt_completion.jsonl": (144, 123, {"duplicate": 21}),
    "openai_toy_chat_fine_tuning.jsonl": (5, 4, {"no user turn": 1}),
    "reason_tool_use_demo_50.jsonl": (50, 50, {}),
    "retail_tool_use_head.jsonl": (8, 8, {}),
    "stock_toolcall_validation.jsonl": (10, 10, {}),
    "torchspec_kimi_conversations.jsonl": (8, 4, {MEDIA: 3, "duplicate": 1}),
    "trivia_qa_pairs.jsonl": (500, 480, {"duplicate": 20}),
    "truthfulqa.csv": (817, 817, {}),
    "xtuner_reasoning_zh.jsonl": (17, 12, {MEDIA: 5}),
    "HumanEval.jsonl.gz": (164, 164, {}),
    "gsm8k_test_head.jsonl": (200, 200, {}),
    "mt_bench_questions.jsonl": (80, 0, {}),
    "arena_hard_v0.1.jsonl": (500, 0, {}),
    "dolly_sample.jsonl": (100, 100, {}),
    "gpteacher_codegen.json": (4535, 4535, {}),
    "gpteacher_roleplay.json": (1923, 1923, {}),
    "gsm8k_train.jsonl": (7473, 7473, {}),
    "mbpp.jsonl": (974, 974, {}),
    "nq_open_efficientqa_dev.jsonl": (1800, 1800, {}),
    "oasst_validation.jsonl": (418, 418, {}),
    "self_instruct_seed_tasks.jsonl": (175, 175, {}),
    "self_instruct_user_oriented.jsonl": (252, 252, {}),
    "smollm2_135m_answers.jsonl.gz": (17067, 17067, {}),
}


def find(shared, name):
    return next((shared / "data").rglob(name))


def test_every_file_is_listed(shared):
    assert {file.name for file in (shared / "data").rglob("*.*")} == {*FILES, "SOURCES.md"}


@pytest.mark.parametrize("name", FILES)
def test_the_counts_add_up(shared, name):
    rows, account = read(find(shared, name), columns=COLUMNS.get(name, {}))
    answered = sum(any(message["role"] == "assistant" for message in row.messages) for row in rows)
    assert (account.read, answered, account.dropped) == FILES[name]
    assert len(rows) == account.kept


@pytest.mark.parametrize("name", COLUMNS)
def test_the_message_guesses_the_columns(shared, name):
    with pytest.raises(UserError, match="columns: {{user: {user}, assistant: {assistant}}}".format(**COLUMNS[name])):
        read(find(shared, name))


def test_no_part_of_a_turn_is_lost(shared):
    file = find(shared, "reason_tool_use_demo_50.jsonl")
    for line, row in zip(file.read_text().splitlines(), read(file)[0], strict=True):
        for turn, message in zip(json.loads(line)["messages"], row.messages, strict=True):
            kinds = ("text", "reasoning", "tool_call")
            texts, thoughts, calls = ([p["value"] for p in turn["content"] if p["type"] == kind] for kind in kinds)
            assert (message["content"], message.get("reasoning_content", "")) == ("".join(texts), "".join(thoughts))
            assert [call["function"] for call in message.get("tool_calls", [])] == list(map(json.loads, calls))
