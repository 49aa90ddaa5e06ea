import pytest

from hs_assets.conversations.conversation import Conversation
from hs_assets.pipeline.results import served_evaluation
from hs_assets.registry.decontamination import TurnReader
from hs_assets.registry.eval_prompts import interleave_categories
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.published_templates import NAMES, published, sampler
from hs_assets_tests.support.tiny import make_tokenizer, sums


def prompt(text, **more):
    return {"messages": [{"role": "user", "content": text}], **more}


def test_a_few_prompts_cover_every_category():
    rows = [Conversation(None, **prompt("a", category=name)) for name in "xxxyyz"]
    assert "".join(row.category for row in interleave_categories(rows)) == "xyzxyx"


def test_rows_that_repeat_a_prompt_are_filtered_by_the_version_and_cost_no_states(project):
    project.data(sums(0, 12))
    project.recipe()
    before = project.capture().inputs()
    project.data([prompt(" what is 3  PLUS 3?"), prompt("What is 9 plus 2?"), prompt("Something else")], "eval.jsonl")
    project.recipe(evaluation={"prompts": "eval.jsonl"}, dataset={"weight": 2})
    pipeline = project.pipeline()
    after = pipeline.inputs()
    assert sorted((chunk.rows, chunk.absent, chunk.weight) for chunk in after.chunks) == [(4, [1], 2), (8, [3], 2)]
    assert after.states == before.states and after.fingerprint != before.fingerprint

    (project.folder / "eval.jsonl").unlink()  # status reads no source
    status = project.status()
    assert (status["rows"]["kept"], status["rows"]["dropped"]) == (10, {"repeats an evaluation prompt": 2})
    assert status["stages"]["states"]["done"] == 2
    with pytest.raises(UserError, match=r"evaluation\.prompts.*eval\.jsonl does not exist"):
        project.run()


@pytest.mark.parametrize(("rows_as_tokens", "prompts_as_tokens"), [(False, True), (True, False), (True, True)])
def test_a_repeat_is_found_whichever_side_came_tokenized(project, rows_as_tokens, prompts_as_tokens):
    reader = sampler(make_tokenizer())

    def row(question, as_tokens):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        if not as_tokens:
            return {"messages": [*messages, {"role": "assistant", "content": "It is a sum."}]}
        return {"prompt_ids": reader.prompt_ids(messages), "completion_ids": [40, 41, 2]}

    project.data([row(pair["question"], rows_as_tokens) for pair in sums(0, 6)])
    project.data([row(text, prompts_as_tokens) for text in (" what is 3  PLUS 3?", "What is 4")], "eval.jsonl")
    project.recipe(evaluation={"prompts": "eval.jsonl"})
    assert [chunk.absent for chunk in project.tokenize().inputs().chunks] == [[3]]


@pytest.mark.parametrize("name", NAMES)
def test_a_users_words_are_found_in_the_tokens_of_a_published_template(shared, name):
    tokenizer = sampler(published(name))
    turns = [("user", "First,\n\nthis."), ("assistant", "Yes."), ("user", "What is 3 plus 3?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    reader = TurnReader(tokenizer, name)
    assert reader.turns(tokenizer.prompt_ids(messages[:1]))[-1] == "first, this."
    assert {"first, this.", "what is 3 plus 3?"} <= set(reader.turns(tokenizer.prompt_ids(messages)))


def test_evaluation_settings_train_nothing_and_a_weight_does(project):
    def identity(**recipe):
        project.recipe(**recipe)
        pipeline = project.tokenize()
        return pipeline.inputs().fingerprint, served_evaluation(pipeline, pipeline.inputs()).path

    project.data(sums(0, 4))
    plain, longer = identity(), identity(evaluation={"max_tokens": 9})
    assert plain[0] == longer[0] != identity(dataset={"weight": 3})[0]
    assert plain[1] != longer[1]


def test_later_turns_count_in_the_digest_but_an_older_record_keeps_its_own(project):
    def read(second):
        project.data([{"turns": ["One?", second]}, {"turns": ["Alone?"]}], "eval.jsonl")
        pipeline = project.pipeline()
        pipeline.read_prompts()
        return pipeline.prompts

    project.data(sums(0, 4))
    project.recipe(evaluation={"prompts": "eval.jsonl"})
    prompts = read("Two?")
    assert [[message["content"] for message in row.messages] for row in prompts.later] == [["One?", "Two?"]]
    older = prompts.model_copy(update={"later": None, "digest": "of the first turns"})
    [file] = (project.store / "prompts").glob("*.json")
    project.pipeline().store.replace(f"prompts/{file.name}", older)
    assert (read("Two?").digest, read("Two?").later) == (older.digest, prompts.later)
    assert read("Another?").digest != older.digest
