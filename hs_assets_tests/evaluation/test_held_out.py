"""The evaluation and the gate take their prompts from the trainer's own validation split."""

import pytest

from hs_assets.conversations.ingest import ingest
from hs_assets.evaluation.answering import Answerer
from hs_assets.evaluation.held_out import held_out_prompts
from hs_assets.stages.worker import Worker
from hs_assets.training.dataset import DraftDataset
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.tiny import sums


def greetings(count):
    turns = [("user", "Hi"), ("assistant", "Hello there"), ("user", "What is {} plus 1?"), ("assistant", "A sum.")]
    return [{"messages": [{"role": role, "content": text.format(n)} for role, text in turns]} for n in range(count)]


def prompts_of(pipeline, longest=500):
    return held_out_prompts(pipeline.store, pipeline.inputs(), Worker().chat_tokenizer(pipeline), longest, 100)["main"]


@pytest.mark.parametrize("rows", [sums(0, 40), greetings(40), sums(0, 2)], ids=["distinct", "all say hi", "two rows"])
def test_each_row_that_the_trainer_holds_out_gives_one_prompt(project, rows):
    project.data(rows)
    project.recipe(dataset={"chunk_rows": 20}, evaluation={"validation_share": 0.3})
    pipeline = project.capture()
    corpus, prompts = DraftDataset(pipeline.store, pipeline.inputs()), prompts_of(pipeline)
    assert sorted(one.row for one in prompts) == sorted(tuple(corpus.origin(n).values()) for n in corpus.validation)
    texts = {Worker().chat_tokenizer(pipeline).tokenizer.decode(prompt.ids) for prompt in prompts}
    assert len(texts) == len(prompts) and all(text.endswith("<turn>assistant\n") for text in texts)
    assert prompts_of(pipeline, longest=3) == []


def test_the_split_is_the_same_before_any_tokens_are_stored(project):
    project.data(sums(0, 24))
    project.recipe(evaluation={"validation_share": 0.3})
    pipeline = project.pipeline()
    ingest(pipeline.sources[0], pipeline.store, Progress())
    assert prompts_of(pipeline) == prompts_of(project.tokenize()) != []


def test_a_row_that_is_trained_from_its_first_token_gives_its_first_half(project):
    project.data([{"input_ids": list(range(n, n + 10)), "loss_mask": [1] * 10} for n in range(10, 20)])
    project.recipe()
    assert {len(prompt.ids) for prompt in prompts_of(project.tokenize())} == {5}


def test_further_answers_differ_are_repeatable_and_continue_greedily(project):
    project.data(sums(0, 4))
    project.recipe()
    pipeline = project.tokenize()
    answerer = Answerer(pipeline.recipe, pipeline.target, pipeline.inputs(), Progress(), serve=False)
    [prompt] = prompts_of(pipeline)[:1]
    answers = answerer.varied_answers([(prompt, variant) for variant in range(6)], 16, "")
    assert answers[0].prompt == prompt.ids and len({tuple(one.prompt) for one in answers}) == 6
    assert all(len(one.prompt) + len(one.answer) <= len(prompt.ids) + 16 for one in answers)
    again = answerer.varied_answers([(prompt, 4), (type(prompt)(answers[5].prompt, ""), 0)], 16, "")
    assert again[0] == answers[4] and again[1].answer[: len(answers[5].answer)] == answers[5].answer != []
