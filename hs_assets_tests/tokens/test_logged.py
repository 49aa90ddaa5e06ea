"""What a logged row says about how it was served decides its tokens."""

import pytest

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.detect import FormatDetector
from hs_assets.recipe.data import Columns
from hs_assets_tests.support.published_templates import NAMES, answers, published, sampler
from hs_assets_tests.support.reading import assistant, user

pytestmark = pytest.mark.usefixtures("shared")

QUESTION = "How deep is it?"
ANSWER = "It is four metres deep."
UNKNOWN_MARKUP = ("command-r", "minimax-m2")


def convert(row):
    return FormatDetector(Columns()).conversation(row)


def logged(request=None, choice=None, **body):
    choice = {"message": assistant(ANSWER), "finish_reason": "stop"} | (choice or {})
    return {"request": {"messages": [user(QUESTION)]} | (request or {}), "response": {"choices": [choice], **body}}


def texts(name, row, **options):
    """Return the prompt and the trained text of a row's one answer."""
    [pair] = answers(sampler(published(name), **options).samples(convert(row)))
    return tuple(map(published(name).decode, pair))


def test_a_row_s_options_come_before_the_recipe_s():
    row = logged({"chat_template_kwargs": {"enable_thinking": False}})
    for options in ({}, {"enable_thinking": True}):
        prompt, trained = texts("qwen3", row, **options)
        assert (prompt.endswith("</think>\n\n"), trained) == (True, f"{ANSWER}<|im_end|>")
    chat = sampler(published("qwen3"))
    assert published("qwen3").decode(chat.prompt_ids(convert(row).messages[:1])) == prompt
    assert "Reasoning: high" in texts("gpt-oss", logged({"reasoning_effort": "high"}))[0]


def test_a_row_cannot_bring_a_template_or_replace_the_messages():
    given = {"chat_template": "{{ 6 * 7 }}", "messages": [], "tokenize": True, "tools": [1], "unknown": 1}
    assert texts("qwen3", logged({"chat_template_kwargs": given})) == texts("qwen3", logged())


@pytest.mark.parametrize("name", ["qwen3", "llama-3.1", "gpt-oss"])
def test_a_prefill_is_not_trained(name):
    request = {"messages": [user(QUESTION), assistant("It is")], "continue_final_message": True}
    prompt, trained = texts(name, logged(request, {"message": assistant(" four metres deep.")}))
    assert (prompt[-5:], trained.partition("<")[0]) == ("It is", " four metres deep.")


def test_served_ids_are_trained_if_they_are_the_target_s():
    tokenizer = published("qwen3")
    prompt_ids = tokenizer.encode(f"Another template: {QUESTION}")
    answer_ids = [token for letter in ANSWER for token in tokenizer.encode(letter)] + [tokenizer.eos_token_id]
    row = logged(choice={"token_ids": answer_ids}, prompt_token_ids=prompt_ids)
    assert answers(sampler(tokenizer).samples(convert(row))) == [(prompt_ids, answer_ids)]
    assert answers(sampler(tokenizer).samples(convert(logged(choice={"token_ids": answer_ids}))))[0][1] == answer_ids
    for foreign in ([token + 1 for token in answer_ids[:-1]], [10**8]):
        assert texts("qwen3", logged(choice={"token_ids": foreign}, prompt_token_ids=prompt_ids)) == texts(
            "qwen3", logged()
        )


@pytest.mark.parametrize("name", NAMES)
def test_no_template_is_applied_twice(name):
    tokenizer = published(name)
    chat = sampler(tokenizer)
    history = [{"role": "system", "content": "Be brief."}, user("Hello."), assistant("Good day."), user(QUESTION)]
    prompt = tokenizer.decode(chat.prompt_ids(history))
    row = {"request": {"prompt": prompt}, "response": {"choices": [{"text": ANSWER, "finish_reason": "stop"}]}}
    if name in UNKNOWN_MARKUP:
        with pytest.raises(InvalidRow, match="already rendered"):
            convert(row)
    else:
        [(prompt_ids, _)] = answers(chat.samples(convert(row)))
        assert tokenizer.decode(prompt_ids) == prompt
