"""The engine stays full across the ends of chunks, and the answers are those of one row at a time."""

import random
from contextlib import closing

import pytest

from hs_assets.answers import regenerate as regeneration
from hs_assets.answers.regenerate import read_answers, regenerate
from hs_assets.answers.turns import Rewritten
from hs_assets.conversations.chunks import to_row, write_conversations
from hs_assets.conversations.conversation import Conversation
from hs_assets.engines.torch import engine as torch_engine
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Store
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.tiny import sums


class ShufflingEngine:
    """Answers one request at each step, chosen at random, with the request in capitals."""

    concurrency = 5

    def __init__(self, seed, steps=10**6):
        self.random, self.steps = random.Random(seed), steps
        self.waiting, self.loads, self.answered = {}, [], []

    def submit(self, key, request):
        self.waiting[key] = request

    def collect(self):
        if len(self.loads) == self.steps:
            raise KeyboardInterrupt
        self.loads.append(len(self.waiting))
        key = self.random.choice(list(self.waiting))
        self.answered.append(self.waiting.pop(key))
        return [(key, self.answered[-1].upper())]


def rewrite(row):
    answer = yield row.messages[0]["content"]
    return Rewritten([*row.messages, {"role": "assistant", "content": answer}])


def chunks_of(folder, sizes):
    store = Store(str(folder))
    pairs = [(Artifact(store, f"conversations/{n}"), Artifact(store, f"answers/{n}")) for n in range(len(sizes))]
    for chunk, ((conversations, _), size) in enumerate(zip(pairs, sizes, strict=True)):
        rows = [Conversation(f"q{chunk}-{n}", [{"role": "user", "content": f"q{chunk}-{n}"}]) for n in range(size)]
        write_conversations(conversations, [to_row(row) for row in rows])
    return pairs


def run(pairs, engine):
    with closing(regenerate(pairs, rewrite, lambda: engine, Progress())) as manifests:
        return [manifest.facts["rows"] for manifest in manifests]


def test_the_engine_runs_low_only_at_the_very_end(tmp_path):
    engine = ShufflingEngine(0)
    assert run(chunks_of(tmp_path, [7, 2, 1, 10]), engine) == [7, 2, 1, 10]
    assert engine.loads == [5] * 16 + [4, 3, 2, 1]


@pytest.mark.parametrize("seed", range(6))
def test_an_interrupted_run_answers_each_row_once_and_in_its_place(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(regeneration, "MAX_OPEN_CHUNKS", draw.choice([1, 2, 64]))
    sizes = [draw.randint(1, 6) for _ in range(5)]
    pairs = chunks_of(tmp_path, sizes)
    first, second = ShufflingEngine(seed, steps=draw.randrange(sum(sizes))), ShufflingEngine(seed)
    with pytest.raises(KeyboardInterrupt):
        run(pairs, first)
    assert run(pairs, second) == sizes

    asked = [f"q{chunk}-{n}" for chunk, size in enumerate(sizes) for n in range(size)]
    assert sorted(first.answered + second.answered) == asked
    answers = [row.messages[-1]["content"] for _, out in pairs for row in read_answers(out)]
    assert answers == [question.upper() for question in asked]
    assert not list(tmp_path.rglob("saved"))


def test_the_engine_is_set_up_for_the_unanswered_rows_of_all_datasets(project, monkeypatch):
    load, loaded_for = torch_engine.load_generation, []

    def noting_rows(setup, options, progress):
        loaded_for.append(options.rows)
        return load(setup, options, progress)

    monkeypatch.setattr(torch_engine, "load_generation", noting_rows)
    datasets = {name: {"path": f"{name}.jsonl", "chunk_rows": 4} for name in ("few", "many")}
    project.recipe(datasets=datasets, answers={"regenerate": True, "max_tokens": 2})
    project.data(sums(0, 4), "few.jsonl")
    for rows in (12, 16):
        project.data(sums(4, 4 + rows), "many.jsonl")
        project.run(until="answers")
    assert loaded_for == [16, 4]
