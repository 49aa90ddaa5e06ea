"""From prompts alone to a draft that vLLM serves, and the faults that must not get that far."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from vllm import EngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from hs_assets.engines.vllm import serving as vllm_serving
from hs_assets.engines.vllm.serving import PROBABILISTIC
from hs_assets.evaluation import held_out
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.endpoint import questions
from hs_assets_tests.support.fitted import altered, write_recipes
from hs_assets_tests.support.newest_vllm import ON_NEWEST, allow_interpreted_sampling
from hs_assets_tests.support.project import project_in


@pytest.fixture(scope="module")
def finished(tmp_path_factory, target):
    """The folder that one `run` leaves."""
    with pytest.MonkeyPatch.context() as patch:
        project = project_in(tmp_path_factory.mktemp("finished"), target, patch)
        write_recipes(project, "vllm", concurrency=[1, 2], draft_lengths=[2, 3])
        project.run()
    return project.folder


@pytest.fixture
def draft(project, finished):
    shutil.copytree(finished, project.folder, dirs_exist_ok=True)
    return project.status()["drafts"][0]


@pytest.fixture
def starts(monkeypatch):
    """Grows whenever the evaluation or the gate starts vLLM to generate."""
    found, real = [], vllm_serving.start_vllm
    monkeypatch.setattr(vllm_serving, "start_vllm", lambda *given, **fixed: found.append(1) or real(*given, **fixed))
    return found


def serve_instead(monkeypatch, folder):
    """Plant a fault between the trainer and the server: vLLM is given another folder than the one predicted."""
    real = vllm_serving.start_vllm

    def start_vllm(*arguments, speculative_config, **fixed):
        return real(*arguments, speculative_config=speculative_config | {"model": str(folder)}, **fixed)

    monkeypatch.setattr(vllm_serving, "start_vllm", start_vllm)


def learnt_rows(split, inputs, drafts):
    return {"main": {(chunk.digest, row) for chunk in inputs.chunks for row in range(chunk.rows)}}


def test_one_run_ends_in_a_served_draft_that_does_as_predicted(project, cli, draft):
    assert draft["released"] and draft["served"]["steps"] > 0
    assert draft["served"] == draft["predicted"]
    assert draft["same_text"] == 1
    assert [(s["concurrency"], s["draft_length"]) for s in draft["speeds"]] == [
        (c, k) for c in (1, 2) for k in (0, 2, 3)
    ]
    assert draft["command"] in cli("status", "demo.yaml")[1]

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    arguments = EngineArgs.from_cli_args(parser.parse_args(shlex.split(draft["command"])[1:]))
    assert arguments.speculative_config == {"method": "eagle3", "model": draft["path"], **draft["serving_options"]}


def test_one_start_serves_samples_and_times_every_length(project, cli, draft, starts, monkeypatch):
    allow_interpreted_sampling(monkeypatch)
    write_recipes(project, "torch", samples=4, max_tokens=12, temperature=0.1, concurrency=[1], draft_lengths=[1, 4])
    status, output, error = cli("evaluate", "seen.yaml", "--draft", draft["path"], "--json")
    assert status == 0, error
    found = json.loads(output)
    assert len(starts) == 1
    assert found["served"] == found["predicted"] and found["served"]["length"] > 1.2
    alone, short, long = found["speeds"]
    assert alone["acceptance_length"] is None and 1 < short["acceptance_length"] <= 2 and long["acceptance_length"] > 1
    assert bool(found["probabilistic"]) == ON_NEWEST
    is_better = ON_NEWEST and found["probabilistic"]["length"] > found["served"]["length"]
    assert (PROBABILISTIC.items() <= found["serving_options"].items()) == is_better


def test_an_engine_that_cannot_change_is_started_for_each_length(project, cli, draft, monkeypatch):
    monkeypatch.setattr(vllm_serving, "_attach_draft", lambda worker, attached: attached or worker.no_such_name)
    write_recipes(project, "torch", samples=2, max_tokens=8, concurrency=[1])
    status, output, error = cli("evaluate", "seen.yaml", "--draft", draft["path"], "--json")
    assert status == 0 and "no_such_name" in error, error
    found = json.loads(output)
    assert [speed["draft_length"] for speed in found["speeds"]] == [0, 3] and found["same_text"] == 1


@pytest.mark.parametrize("speculators", [False, True])
def test_vllms_counters_equal_the_prediction_where_much_is_accepted(project, cli, draft, tmp_path, speculators):
    write_recipes(project, "torch" if speculators else "vllm", concurrency=[] if speculators else [16])
    folder = altered(draft["path"], tmp_path / "copy", speculators=speculators)
    status, output, error = cli("evaluate", "seen.yaml", "--draft", folder, "--json")
    assert status == 0, error
    found = json.loads(output)
    assert found["served"] == found["predicted"]
    assert 0.02 < found["served"]["per_position"][-1] < 1
    assert (list(found["served"]["categories"]), found["same_text"]) == (["even", "odd"], None if speculators else 1)


@pytest.mark.parametrize(
    ("fault", "in_vllm_alone", "messages"),
    [
        ({"without": "d2t"}, False, ["lacks the tensor d2t"]),
        ({"without": "d2t"}, True, ["collapses", "the draft's d2t"]),
        ({"theta": 1e6}, False, ["RoPE setting looks wrong", "'rope_theta': 10000.0}. Write"]),
        ({"theta": 1e6}, True, ["vLLM acts as if the draft's RoPE setting were", "1000000.0}, but"]),
    ],
)
def test_a_planted_fault_is_named(project, cli, draft, tmp_path, monkeypatch, fault, in_vllm_alone, messages):
    write_recipes(project, "torch", concurrency=[])  # for the states alone, which saves a start
    faulty = altered(draft["path"], tmp_path / "faulty", **fault)
    if in_vllm_alone:
        serve_instead(monkeypatch, faulty)
    status, output, error = cli("evaluate", "seen.yaml", "--draft", draft["path"] if in_vllm_alone else faulty)
    assert status == 1 and "vllm serve" not in output
    assert all(message in error for message in messages), error


def test_only_a_draft_that_passes_in_vllm_stays_released(project, draft, tmp_path, monkeypatch):
    def state():
        [now] = project.status()["drafts"]
        return now["released"], bool(now["served"]), bool(now["problems"])

    shutil.rmtree(project.store / "evaluations")
    write_recipes(project, "torch", serve=False, concurrency=[])
    project.run()
    assert state() == (True, False, False)

    write_recipes(project, "torch", concurrency=[])
    with monkeypatch.context() as patch, pytest.raises(UserError, match="failed its evaluation"):
        # A fault shows only where much is accepted, which for a random target is on the prompts that were learnt.
        patch.setattr(held_out, "_validation_rows", learnt_rows)
        serve_instead(patch, altered(draft["path"], tmp_path / "faulty", without="d2t"))
        project.run()
    assert state() == (False, True, True)
    assert project.run() == 2
    assert state() == (True, True, False)
    assert project.run() == 0


def test_the_gate_compares_on_answers_from_the_evaluations_vllm(project, draft, starts):
    assert "2 drafted" in Path(draft["report"]).read_text() and "Served by vLLM" in Path(draft["card"]).read_text()
    project.data(questions(100, 108), "asked.jsonl")
    write_recipes(project, "torch", concurrency=[], prompts="asked.jsonl")
    recipe = project.folder / "demo.yaml"
    recipe.write_text(recipe.read_text().replace("epochs: 50", "epochs: 1"))
    project.run()
    assert len(starts) == 1
    first, second = project.status()["drafts"]
    assert second["served"] == second["predicted"] and first["released"] == (not second["gate"]["passed"])
    assert [entry["prompts"] for entry in second["gate"]["comparisons"] if entry["on"] == "prompts"] == [8]


def test_a_trial_includes_serving(project, cli):
    write_recipes(project, "torch")
    status, output, error = cli("run", "demo.yaml", "--trial")
    assert status == 0, error
    assert "served:" in output and "vllm serve" in output
    assert project.status()["drafts"] == []
