"""Several answers to each prompt, and prompts that the target writes."""

from contextlib import closing
from itertools import count

import pytest

from hs_assets.answers.regenerate import read_answers
from hs_assets.answers.synthesize import NO_NEW_PROMPT
from hs_assets.conversations.ingest import ingest
from hs_assets.conversations.synthesized import OPENINGS
from hs_assets.evaluation.held_out import held_out_prompts
from hs_assets.pipeline.rows import REPEAT
from hs_assets.recipe.data import SYNTHESIZED
from hs_assets.stages.worker import Worker
from hs_assets.tokens.chunks import read_samples
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.training.online import read_index
from hs_assets.training.split import Split
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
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


@pytest.mark.parametrize(("opening", "chats", "samples"), [("Say {}", 4, 11), ("Hi", 12, 4)])
def test_the_samples_of_a_conversation_fall_on_one_side(project, opening, chats, samples):
    turns = [("user", opening), ("assistant", "Yes."), ("user", "And {}?")]
    project.data(
        {"id": str(n), "messages": [{"role": role, "content": text.format(n)} for role, text in turns]}
        for n in range(chats)
    )
    with chat(project, lambda body, _: choice(content="It is so.")) as url:
        answers = {"regenerate": True, "url": url, "samples": samples}
        project.recipe(dataset={"chunk_rows": 25}, answers=answers, evaluation={"validation_share": 0.2})
        pipeline = project.tokenize()
    inputs = pipeline.inputs()
    tokens = [pipeline.artifact("tokens", chunk.digest) for chunk in inputs.chunks]
    ids = [sample.id for chunk in tokens for sample in read_samples(chunk)]
    split = Split(pipeline.store, inputs, list(map(read_index, tokens)))
    training, validation = ({ids[sample] for sample in side} for side in (split.training, split.validation))
    assert training and validation and not training & validation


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


def test_written_prompts_are_checked_against_evaluation_prompts_that_come_later(project):
    project.data([{"prompt": "add 1  and 2."}], "eval.jsonl")
    with writer(project, iter(["Add 1 and 2.", " is 3 and 4?"]), []) as url:
        answers = {"regenerate": True, "url": url, "concurrency": 1}
        dataset = {"path": SYNTHESIZED, "synthesize": 2}
        project.recipe("checked", dataset, answers=answers, evaluation={"prompts": "eval.jsonl"})
        early = project.pipeline("checked")
        ingest(early.sources[0], early.store, Progress())
        assert [chunk.absent for chunk in early.inputs().chunks] == [[]]
        synthesizing(project, url, 2)
    assert [chunk.absent for chunk in project.pipeline("checked").inputs().chunks] == [[0]]
    assert project.status("checked")["rows"]["dropped"] == {REPEAT: 1}

    project.recipe("checked", dataset, answers=answers | {"seed": 7}, evaluation={"prompts": "eval.jsonl"})
    assert [chunk.absent for chunk in project.pipeline("checked").inputs().chunks] == [[]]  # it writes other prompts


def test_held_out_prompts_need_only_the_answers_of_the_chunks_in_use(project):
    def held_out(inputs):
        return held_out_prompts(pipeline.store, inputs, Worker().chat_tokenizer(pipeline), 500, 9)["main"]

    with writer(project, (f" add {n} and {n}" for n in count()), []) as url:
        dataset = {"path": SYNTHESIZED, "synthesize": 6, "chunk_rows": 3}
        project.recipe(dataset=dataset, answers={"regenerate": True, "url": url, "concurrency": 1})
        pipeline = project.pipeline()
        first, second = (chunk.digest for chunk in ingest(pipeline.sources[0], pipeline.store, Progress()).chunks)
        with closing(Worker()) as worker:
            list(worker.answers(pipeline, [first]))
            with pytest.raises(UserError, match="--until answers"):
                held_out(pipeline.inputs())
            assert {prompt.row[0] for prompt in held_out(pipeline.inputs().leaving_out({second}))} == {first}
            list(worker.answers(pipeline, [second]))
    assert held_out(pipeline.inputs()) == held_out(project.tokenize().inputs()) != []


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
