"""Rows that could be read with part of their text left out."""

import pytest

from hs_assets.utils.errors import UserError
from hs_assets_tests.support.reading import jsonl, read


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        ({"output": {"name": "pear", "value": "12"}}, '{"name": "pear", "value": "12"}'),
        ({"output": ["pear", "fig"]}, '["pear", "fig"]'),
        ({"output": [{"name": "pear"}]}, '[{"name": "pear"}]'),
        ({"answer": [2, 3, 5]}, "[2, 3, 5]"),
        ({"answers": {"text": ["pear", "a pear"], "answer_start": [3, 1]}}, "pear"),
    ],
)
def test_a_structured_answer_is_kept_whole(tmp_path, answer, text):
    assert read(jsonl(tmp_path, [{"instruction": "Which?", **answer}]))[0][0].messages[1]["content"] == text


@pytest.mark.parametrize(
    "options",
    [
        {"choices": {"text": ["pear", "fig"], "label": ["A", "B"]}},
        {"options": {"A": "pear", "B": "fig"}},
        {"A": "pear", "B": "fig", "C": "plum"},
    ],
)
def test_a_question_is_not_parted_from_its_options(tmp_path, options):
    with pytest.raises(UserError, match="cannot tell the turns"):
        read(jsonl(tmp_path, [{"question": "Which?", "answer": "A", **options}]))


def test_a_history_under_another_name_is_kept(tmp_path):
    [row], _ = read(jsonl(tmp_path, [{"chat_history": [["a", "b"]], "question": "c", "answer": "d"}]))
    assert [message["content"] for message in row.messages] == ["a", "b", "c", "d"]


@pytest.mark.parametrize("key", ["system", "id"])
def test_a_misspelt_column_is_an_error(tmp_path, key):
    with pytest.raises(UserError, match="has the column 'sytem'"):
        read(jsonl(tmp_path, [{"system": "s", "question": "q", "answer": "a"}]), columns={key: "sytem"})


def test_one_message_in_a_row_gets_no_columns_line(tmp_path):
    with pytest.raises(UserError, match="Group each conversation"):
        read(jsonl(tmp_path, [{"conversation_id": "c", "role": "user", "content": "Hi"}]))
