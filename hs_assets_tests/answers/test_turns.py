from dataclasses import replace
from datetime import date

import pytest

from hs_assets.answers.turns import Rewriter
from hs_assets.conversations.conversation import Conversation, InvalidRow
from hs_assets.engines.generation import Reply
from hs_assets.store.specs import AnswerSpec, TokenSpec
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets_tests.support import tiny
from hs_assets_tests.support.turns import CALL, TEMPLATE, say

END = 2


@pytest.fixture(scope="module")
def sampler():
    spec = TokenSpec(tokenizer="", chat_template=TEMPLATE, template_options={}, today=date(2025, 1, 1), max_length=256)
    return ChatTokenizer(tiny.make_tokenizer(), spec)


def rewrite(sampler, messages, reply=None, context=256, **row):
    """The requests made, and the row that results."""
    spec = AnswerSpec(prompts="", weights="", model=None, temperature=1, top_p=1, seed=0, max_tokens=None)
    row, requests, sent = Conversation("row", messages, **row), [], None
    turns = Rewriter(sampler, spec, context).rewrite(row)
    try:
        while True:
            requests.append(turns.send(sent))
            sent = reply or Reply(False, [*sampler.tokenizer.encode(f"new {len(requests)}"), END])
    except StopIteration as end:
        return requests, replace(row, messages=end.value.messages)


def trained(sampler, row):
    """Each stretch of trained tokens, with all that comes before it."""
    found = []
    for sample in sampler.samples(row):
        mask = [0, *sample.loss_mask, 0]
        edges = [place for place in range(len(mask) - 1) if mask[place] != mask[place + 1]]
        found += [(sample.input_ids[:a], sample.input_ids[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    return found


@pytest.mark.parametrize(
    ("roles", "expected"),
    [("u", "u1"), ("su", "su1"), ("uu", "u1u2"), ("uaua", "u1u2"), ("uau", "u1u2"), ("aua", "au1"), ("uuau", "uu1u2")],
)
def test_each_answer_is_asked_for_in_order_and_trained_after_the_prompt_that_drew_it(sampler, roles, expected):
    names = {"s": "system", "u": "user", "a": "assistant"}
    requests, row = rewrite(sampler, [say(names[role], f"old {role}") for role in roles])
    assert "".join(message["content"][-1] for message in row.messages) == expected
    answers = [message["token_ids"] for message in row.messages if "token_ids" in message]
    assert trained(sampler, row) == [(q.prompt_ids, ids) for q, ids in zip(requests, answers, strict=True)]
    assert len({request.seed for request in requests}) == len(requests)


@pytest.mark.parametrize("with_ids", [True, False])
def test_recorded_tool_results_are_replayed_after_their_own_call(sampler, with_ids):
    recorded = [say("user", "Add."), say("assistant", tool_calls=[CALL]), say("tool", "41"), say("assistant", "old")]
    ids = [*sampler.tokenizer.encode("mine"), END]
    reply = Reply(False, ids) if with_ids else Reply(False, message=say("assistant", "mine"))
    requests, row = rewrite(sampler, recorded, reply, tools=[CALL])
    second = sampler.tokenizer.decode(requests[1].prompt_ids)
    assert '"name": "add"' in second and "<turn>tool\n41" in second
    assert trained(sampler, row) == [(request.prompt_ids, ids) for request in requests]


def test_reasoning_is_trained_and_kept_out_of_the_content(sampler):
    ids = [*sampler.tokenizer.encode("<think>\nHmm.\n</think>\n\nFour."), END]
    requests, row = rewrite(sampler, [say("user", "a"), say("user", "b")], Reply(False, ids))
    assert row.messages[1] == say("assistant", "Four.", reasoning_content="Hmm.", token_ids=ids)
    assert "Hmm" not in sampler.tokenizer.decode(requests[1].prompt_ids)
    assert [answer for _, answer in trained(sampler, row)] == [ids, ids]


@pytest.mark.parametrize(("opener", "closer"), [("<seed:think>", "</seed:think>"), ("[THINK]", "[/THINK]")])
def test_reasoning_is_found_in_the_tags_that_the_template_names(opener, closer):
    template = f"{{# {closer} #}}{TEMPLATE}"
    spec = TokenSpec(tokenizer="", chat_template=template, template_options={}, today=date(2025, 1, 1), max_length=256)
    sampler = ChatTokenizer(tiny.make_tokenizer(), spec)
    ids = [*sampler.tokenizer.encode(f"{opener}Hmm.{closer}\nFour."), END]
    row = rewrite(sampler, [say("user", "a")], Reply(False, ids))[1]
    assert row.messages[1] == say("assistant", "Four.", reasoning_content="Hmm.", token_ids=ids)


def test_a_replayed_call_keeps_nothing_of_an_earlier_generation(sampler):
    call = say("assistant", tool_calls=[CALL], token_ids=[9], tokenizer="another", cut=True)
    row = rewrite(sampler, [say("user", "Add."), call, say("tool", "41")], tools=[CALL])[1]
    assert row.messages[1] == say("assistant", tool_calls=[CALL], token_ids=[*sampler.tokenizer.encode("new 1"), END])


@pytest.mark.parametrize("with_ids", [True, False])
def test_no_end_of_turn_is_trained_on_an_answer_that_was_cut(sampler, with_ids):
    ids = sampler.tokenizer.encode("It goes on")
    reply = Reply(True, ids) if with_ids else Reply(True, message=say("assistant", "It goes on"))
    assert trained(sampler, rewrite(sampler, [say("user", "a")], reply)[1])[0][1] == ids


def test_length_bounds_each_request_and_ends_the_conversation(sampler):
    size = len(sampler.prompt_ids([say("user", "a")]))
    requests, _ = rewrite(sampler, [say("user", "a"), say("user", "b")], context=size + 5)
    assert [request.max_tokens for request in requests] == [5]
    with pytest.raises(InvalidRow, match="prompt over"):
        rewrite(sampler, [say("user", "a")], context=size)
    with pytest.raises(InvalidRow, match="empty answer"):
        rewrite(sampler, [say("user", "a")], Reply(False, [END]))


def test_tokenized_rows_and_context_turns_are_left_alone(sampler):
    requests, row = rewrite(sampler, [], input_ids=[1, 2, 3])
    assert (requests, row.input_ids) == ([], [1, 2, 3])
    shot = say("assistant", "example", train=False)
    requests, row = rewrite(sampler, [say("user", "a"), shot, say("user", "b")])
    assert (len(requests), row.messages[1]) == (1, shot)
