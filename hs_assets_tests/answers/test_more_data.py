"""Several answers to each prompt, and prompts that the target writes."""

from itertools import count

import pytest

from hs_assets.answers.regenerate import read_answers
from hs_assets.answers.synthesize import NO_NEW_PROMPT
from hs_assets.conversations.synthesized import OPENINGS
from hs_assets.recipe.data import SYNTHESIZED
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.chat_server import chat, choice
from hs_assets_tests.support.endpoint import endpoint, questions


def stored_answers(pipeline):
    chunks = [chunk for source in pipeline.sources for chunk in pipeline.chunks(source)]
    return [row for chunk in chunks for row in read_answers(pipeline.artifact("answers", chunk.digest)) if row]


def test_samples_differ_share_their_side_of_the_split_and_can_be_added_to(project):
    bodies = []
    project.data([*questions(0, 2), {"messages": "bad"}, *questions(2, 9)])
    with chat(project, lambda body, _: bodies.append(body) or choice(content=str(body["seed"]))) as url:
        for samples in (2, 3):
            project.recipe(dataset={"limit": 5}, answers={"regenerate": True, "url": url, "samples": samples})
            rows = stored_answers(project.tokenize())
    assert len({row.messages[1]["content"] for row in rows}) == len(bodies) == 12
    assert len({(row.id, row.split) for row in rows}) == 4
    assert all(body["messages"][0].keys() == {"role", "content"} for body in bodies)
    counts = project.status()["rows"]
    assert (counts["read"], counts["kept"], sum(counts["dropped"].values())) == (15, 12, 3)


def synthesizing(project, url, prompts, **sections):
    answers = {"regenerate": True, "url": url, "concurrency": 1}
    project.recipe(dataset={"path": SYNTHESIZED, "synthesize": prompts}, answers=answers, **sections)
    return project.tokenize()


def writer(project, texts, starts):
    """A server that continues each user's turn with the next of these texts, and ends it unless the text is None."""
    project.recipe()
    pipeline = project.pipeline()
    chat_tokenizer = ChatTokenizer.load(pipeline.target, pipeline.tokens)
    tokenizer = chat_tokenizer.tokenizer

    def respond(path, headers, body):
        if not body:
            return 404, {}
        if "chat" in path:
            return choice(content="Four.")
        starts.append(tokenizer.decode(body["prompt"]))
        text = next(texts)
        ids = tokenizer.encode(text or " on and on and on", add_special_tokens=False)
        ending = {"finish_reason": "stop", "token_ids": ids + chat_tokenizer.stop_ids[:1]}
        return 200, {"choices": [ending if text else {"finish_reason": "length", "token_ids": ids}]}

    return endpoint(respond)


def test_prompts_are_new_and_whole_also_in_a_later_run(project):
    texts = ["Add 1 and 2.", " is 3 and 4?", "add 1, and 2!", None, "Hi", "Add 9 and 9.", "Add 5 and 6."]
    starts = []
    project.data([{"prompt": "Add 9 and 9."}], "eval.jsonl")
    with writer(project, iter(texts), starts) as url:
        for prompts in (2, 3):
            rows = stored_answers(synthesizing(project, url, prompts, evaluation={"prompts": {"path": "eval.jsonl"}}))
    assert [row.messages[0] for row in rows] == [
        {"role": "user", "content": text} for text in ("Add 1 and 2.", "What is 3 and 4?", "Add 5 and 6.")
    ]
    assert (len(starts), starts[1]) == (len(texts), starts[0] + OPENINGS[1])
    assert project.status()["rows"]["kept"] == 3


def test_a_target_that_repeats_itself_costs_the_row(project):
    with writer(project, (" 1 and 2 and 3" for _ in count()), []) as url:
        synthesizing(project, url, 3)
    assert project.status()["rows"]["dropped"] == {NO_NEW_PROMPT: 1}


@pytest.mark.parametrize(
    ("dataset", "answers", "message"),
    [
        ({"synthesize": 5}, {"regenerate": True}, "either `path`, or `synthesize`"),
        ({"synthesize": 5, "path": SYNTHESIZED}, {}, "needs `answers: {regenerate: true}`"),
        ({"synthesize": 5, "path": SYNTHESIZED, "window": 2}, {"regenerate": True}, "reads no file"),
        ({}, {"regenerate": True, "samples": 2, "temperature": 0}, "would be the same"),
    ],
)
def test_a_recipe_that_cannot_give_more_data_is_refused(project, dataset, answers, message):
    project.recipe(dataset=dataset, answers=answers)
    with pytest.raises(UserError, match=message):
        project.pipeline()
