"""The rule, on published templates: each answer is trained once, on what follows the prompt it is served with."""

import functools
import json
import random
from types import SimpleNamespace
from unittest import mock

import pytest

from hs_assets.conversations.conversation import Conversation, InvalidRow
from hs_assets.tokens.capabilities import NO_TOOLS, TOOLS, make_message
from hs_assets_tests.support.published_templates import NAMES, SPECIAL, TODAY, answers, published, sampler

pytestmark = [pytest.mark.usefixtures("shared"), pytest.mark.parametrize("name", NAMES)]

# What is known of the templates from reading them. The code under test knows none of it.
ENDS = {
    "command-r": "<|END_OF_TURN_TOKEN|>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|>",
    "kimi": "<|im_end|>",
    "phi-3.5": "<|end|>",
}
CALL_ENDS = {"glm": "<|observation|>", "gpt-oss": "<|call|>"}
WITHOUT_TOOLS = ("command-r", "gemma", "granite", "kimi-k2-thinking", "phi", "smollm3")
REASONING = ("deepseek", "glm", "gpt-oss", "kimi-k2-thinking", "minimax", "nemotron", "phi-4", "qwen3", "smollm3")
WORDS = [
    "the",
    "sum",
    "é",
    "日本語",
    "😀",
    "{{ x }}",
    '"q"',
    "\\",
    "\n",
    "\n\n",
    "  ",
    "assistant\n",
    "user:",
    "<",
    "]",
]


def look_up(table, name, default):
    return next((value for start, value in table.items() if name.startswith(start)), default)


def modes(name):
    switched = "enable_thinking" in published(name).chat_template
    return [{}, {"enable_thinking": False}, {"enable_thinking": True}] if switched else [{}]


@functools.cache
def sampler_for(name, **options):
    return sampler(published(name), **options)


def served(name, messages, tools=None, prompt=True, **options):
    """What transformers renders, with a message's fields in the form that the template needs."""

    def shown(message):
        if "reasoning_content" in message:
            message = message | {"thinking": message["reasoning_content"]}
        if "tool_calls" in message and name == "deepseek-v3":
            [call] = message["tool_calls"]
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            message = message | {"tool_calls": [call | {"function": function}]}
        return message | {"content": None} if not message["content"] and "distill" in name else message

    if "distill" in name:  # newer releases of transformers leave out a null content, which this template tests for
        options["chat_template"] = published(name).chat_template.replace("is not none", "is string")
    with mock.patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: TODAY)):
        return published(name).apply_chat_template(
            list(map(shown, messages)), tools, tokenize=False, add_generation_prompt=prompt, **options
        )


def conversation(seed, exchanges, words=WORDS, tools=False, system=False):
    """Every text starts and ends with a word of its own."""
    rng, numbers = random.Random(seed), iter(range(10**6))

    def text():
        return " ".join([f"w{next(numbers)}x", *rng.choices(words, k=rng.randrange(6)), f"w{next(numbers)}x"])

    def answer(content, **more):
        return make_message(
            "assistant", content, **more, **({"reasoning_content": text()} if rng.random() < 0.5 else {})
        )

    messages = [make_message("system", text())] if system else []
    for _ in range(exchanges):
        messages.append(make_message("user", text()))
        for _ in range(rng.randrange(3) if tools else 0):
            name = f"{next(numbers):09d}"
            function = {"name": "find", "arguments": {"key": f"é{name}"}}
            messages.append(answer("", tool_calls=[{"id": name, "type": "function", "function": function}]))
            messages.append(make_message("tool", text(), tool_call_id=name))
        messages.append(answer(text()))
    return messages


def check(name, messages, tools=None, imitates=False, **options):
    tokenizer, made = published(name), sampler_for(name, **options)
    samples = made.samples(Conversation(None, messages, tools))
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    off = served(name, [make_message("user", "a")], **options).rstrip().endswith("</think>")
    reasons = name.startswith(REASONING) and "instruct" not in name and not off
    for turn, (prompt_ids, answer_ids) in zip(turns, answers(samples), strict=True):
        answer, text = messages[turn], tokenizer.decode(answer_ids)
        prompt = served(name, messages[:turn], tools, **options)
        assert prompt_ids == tokenizer.encode(prompt, add_special_tokens=False)
        assert prompt_ids == made.prompt_ids(messages[:turn], tools)

        end = look_up(ENDS, name, tokenizer.eos_token)
        end = look_up(CALL_ENDS, name, end) if "tool_calls" in answer else end
        assert answer_ids[-1] == tokenizer.convert_tokens_to_ids(end)
        assert [token for token in answer_ids if token in made.stop_ids] == answer_ids[-1:]
        assert answer["content"] in text
        assert "None" not in text
        if thought := answer.get("reasoning_content"):
            assert text.count(thought) == reasons
        for call in answer.get("tool_calls", []):
            assert text.count(call["function"]["arguments"]["key"]) == 1
            assert '\\"key' not in text
            assert "'key'" not in text
        if not imitates:
            block = ("<think>" if prompt.rstrip().endswith("<think>") else "") + text
            assert block.count("<think>") == block.count("</think>") <= 1
            finished = served(name, messages[: turn + 1], tools, prompt=False, **options)
            if finished.startswith(prompt) and (not thought or (thought in finished) == reasons):
                rest = finished[len(prompt) :]
                assert rest.startswith(text) or rest + end == text
    return samples


def test_each_answer_is_trained_once_after_its_prompt(name):
    for options in modes(name):
        for seed in range(6):
            check(name, conversation(seed, 1 + seed % 3, system=seed % 2 and name != "gemma-2"), **options)


def test_tool_calls_are_trained_or_the_row_is_dropped_with_the_reason(name):
    for options in modes(name):
        for seed in range(4):
            messages = conversation(seed, 3, tools=True)
            if name.startswith(WITHOUT_TOOLS) or name == "llama-3":
                with pytest.raises(InvalidRow, match=NO_TOOLS):
                    check(name, messages, TOOLS, **options)
            else:
                check(name, messages, TOOLS, **options)


def test_imitations_never_move_the_mask(name):
    tokenizer = published(name)
    header = served(name, [make_message("user", "split")]).partition("split")[2]
    words = [*sorted(set(SPECIAL.findall(tokenizer.chat_template))), tokenizer.eos_token, header]
    for seed in range(8):
        check(name, conversation(seed, 2, words), imitates=True)


def test_a_long_conversation_obeys_the_rule_too(name):
    check(name, conversation(0, 19, ["the"]))


def test_one_sample_unless_the_template_rewrites_history(name):
    messages = [
        make_message("user", "a"),
        make_message("assistant", "b"),
        make_message("user", "c"),
        make_message("assistant", "d"),
    ]
    rewrites = ("deepseek-r1", "glm-4.7", "gpt-oss", "minimax", "nemotron", "qwen3.5")
    assert len(check(name, messages)) == 1 + (name.startswith(rewrites) or name in ("deepseek-v3", "qwen3"))


def test_no_system_text_is_lost(name):
    texts = ["first-rule", "second-rule", "question", "reply", "late-rule", "again", "done"]
    roles = ["system", "system", "user", "assistant", "system", "user", "assistant"]
    samples = sampler_for(name).samples(Conversation(None, list(map(make_message, roles, texts))))
    prompt = published(name).decode(answers(samples)[-1][0])
    assert [prompt.count(text) for text in ("first-rule", "second-rule", "late-rule")] == [1, 1, 1]


def test_reasoning_in_the_text_is_trained_unless_the_prompt_has_closed_it(name):
    for options in modes(name):
        for content in ("<think>\nponder\n</think>\n\nreply", "ponder\n</think>\n\nreply"):
            row = Conversation(None, [make_message("user", "a"), make_message("assistant", content)])
            [(prompt, text)] = [
                map(published(name).decode, pair) for pair in answers(sampler_for(name, **options).samples(row))
            ]
            assert ("ponder" in text) != prompt.rstrip().endswith("</think>")
            assert text.count("reply") == 1
            assert (prompt[-30:] + text).count("<think>") <= 1
            assert (prompt[-30:] + text).count("</think>") == (name != "gpt-oss")


def test_a_cut_answer_stops_where_its_text_does(name):
    row = Conversation(None, [make_message("user", "a"), make_message("assistant", "unfinish", cut=True)])
    [(_, ids)] = answers(sampler_for(name).samples(row))
    assert published(name).decode(ids).endswith("unfinish")
