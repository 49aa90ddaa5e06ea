"""What moves the pointer, and what does not."""

import shutil
from pathlib import Path

import dagster as dg
import numpy as np
import pytest
import yaml
from safetensors.torch import load_file, save_file

from hs_assets.defs.local.instance import dagster_home, local_instance
from hs_assets.evaluation import compare
from hs_assets.pipeline.drafts import evaluation_of
from hs_assets.pipeline.results import served_evaluation
from hs_assets.registry.eval_reports import EvaluationReport, commit_report
from hs_assets.registry.history import best_released
from hs_assets.registry.speeds import Speed
from hs_assets.release import gate
from hs_assets.stages.worker import Worker
from hs_assets.store.artifacts import Writer
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.daemon import AT_ONCE, Daemon
from hs_assets_tests.support.model_hub import hub
from hs_assets_tests.support.mtp_heads import save_with_head
from hs_assets_tests.support.nights import STRICT, diverge, finish, night, planned, write_recipe
from hs_assets_tests.support.tiny import sums


def test_a_wrecked_night_is_not_released_and_the_next_trains_from_scratch(released, cli, monkeypatch):
    first = released.status()["drafts"][0]["path"]
    released.data(sums(0, 96))
    write_recipe(released, release=STRICT | {"min_length": 1})
    with monkeypatch.context() as patch:
        diverge(patch)
        status, output, _ = cli("run", "demo.yaml")
    assert status == 0 and "REFUSED BY THE GATE. It is worse than v0001 on " in output
    assert cli("release", "demo.yaml") == (0, f"{first}\n", "")
    with local_instance() as instance:
        key = dg.AssetCheckKey(dg.AssetKey(["demo", "release"]), "gate")
        [check] = [record.evaluation for record in instance.event_log_storage.get_asset_check_execution_history(key, 9)]
    assert not check.passed and check.description.startswith("v0002 is not released. It is worse than v0001")
    assert released.run() == 0

    assert "The next version will train from scratch." in output
    released.data(sums(0, 100))
    version = planned(released)
    assert (version.name, version.parent, version.inputs.refresh) == ("v0003", None, None)
    assert finish(released, version).released == "v0003"
    assert cli("release", "demo.yaml", "--set", "v2")[0] == 0
    assert [draft["released"] for draft in released.status()["drafts"]] == [False, True, False]


def test_a_first_draft_under_the_least_length_is_not_released_and_gets_no_serving_line(released, cli):
    assert released.pipeline().releases().pointer.why == "No draft was released before it."
    file = write_recipe(released, {"learning_rate": 1e-9, "epochs": 1}, name="untrained")
    file.write_text(file.read_text().replace("min_length: 1\n", "samples: 256\n"))
    decision = finish(released, released.capture("untrained").version(), "untrained")
    assert (decision.passed, decision.released) == (False, None) and "release.min_length (1.2)" in decision.why
    [draft] = released.status("untrained")["drafts"]
    shown = cli("status", "untrained.yaml")[1] + Path(draft["card"]).read_text() + Path(draft["report"]).read_text()
    assert "vllm serve" not in shown


@pytest.mark.parametrize(
    ("accelerator", "rates", "passes"), [(True, [90, 60], False), (True, [110, 60], True), (False, [90, 60], True)]
)
def test_a_draft_that_an_accelerator_found_slower_at_every_load_is_withdrawn(released, accelerator, rates, passes):
    pipeline = released.pipeline()
    [version] = pipeline.versions()
    report = evaluation_of(pipeline, version.inputs)[1]
    speeds = [
        Speed(concurrency=concurrency, draft_length=length, tokens_per_second=speed)
        for concurrency, rate in zip((1, 8), rates, strict=True)
        for length, speed in ((0, 100), (3, rate))
    ]
    timed = {"served": report.predicted, "speeds": speeds, "accelerator": accelerator}
    with Writer(served_evaluation(pipeline, version.inputs)) as writer:
        commit_report(report.model_copy(update=timed), writer)
    decision = gate.release(pipeline, version, Worker().answerer)[1]
    assert (decision.passed, decision.released) == (passes, "v0001" if passes else None)
    assert passes or "slower than the target alone at every concurrency: 0.90" in decision.why


def test_small_losses_cannot_add_up(released, monkeypatch):
    """Each night's draft is 0.7% under the last, which the tolerance allows once."""
    write_recipe(released, release=STRICT)
    lengths = {"v0001": 2.0}

    def score(answerer, candidate, baselines, prompts, max_tokens, answers):
        new = lengths[version.name]
        pairs = {name: [[1000, 1000 * (new - 1)], [1000, 1000 * (lengths[name] - 1)]] for name in baselines}
        return {name: np.array([pair] * len(answers)) for name, pair in pairs.items()}

    monkeypatch.setattr(compare, "_score", score)
    decisions = []
    for rows in (66, 68):
        released.data(sums(0, rows))
        version = planned(released)
        lengths[version.name] = 0.993 * lengths[version.parent]
        decisions.append(finish(released, version))
    assert (decisions[0].released, decisions[0].best) == ("v0002", {"main": "v0001"})
    assert decisions[1].released == "v0002" and decisions[1].why.startswith("It is worse than v0001 on dataset main")

    gate.set_release(released.pipeline(), "v0003")  # which accepts the loss for good
    assert best_released(released.pipeline().releases()) == {}


def test_a_rollback_outlasts_runs_ticks_a_lost_database_and_a_draft_in_training(released, cli):
    write_recipe(released, automation=AT_ONCE)
    assert "nothing to roll back to" in cli("rollback", "demo.yaml")[2]
    released.data(sums(0, 80))
    assert night(released).released == "v0002"
    first, second = (draft["path"] for draft in released.status()["drafts"])
    assert cli("rollback", "demo.yaml")[:2] == (0, f"{first}\n")
    shutil.rmtree(dagster_home())
    shutil.rmtree(released.store / "reports")
    with local_instance() as instance:
        assert Daemon(released, instance).settle()[-1] == "release v0002"
    assert released.run() == 0
    write_recipe(released, release={"tolerance": 0.9})
    assert night(released).why == "Its draft was rolled back."
    assert cli("release", "demo.yaml")[1] == f"{first}\n"
    pipeline = released.pipeline()
    assert {pipeline.store.url(path) for path in pipeline.kept()} == {
        str(Path(path).parent) for path in (first, second)
    }

    gate.set_release(pipeline, "v0002")
    released.data(sums(0, 84))
    in_training = planned(released)
    gate.set_release(pipeline, None)
    decision = finish(released, in_training)
    assert (decision.released, decision.why) == ("v0001", "It was refreshed from v0002, which was rolled back.")


def test_a_rollback_during_the_comparison_is_not_overwritten(released, monkeypatch):
    released.data(sums(0, 68))
    night(released)
    released.data(sums(0, 72))
    version, real, moves = planned(released), compare.compare_drafts, [None]

    def run(*arguments):
        while moves:
            gate.set_release(released.pipeline(), moves.pop())
        return real(*arguments)

    monkeypatch.setattr(compare, "compare_drafts", run)
    assert finish(released, version).released == "v0001"


def test_drafts_of_other_layers_are_compared_on_the_targets_answers_too(released):
    released.data([row | {"category": ("even", "odd")[n % 2]} for n, row in enumerate(sums(500, 508))], "asked.jsonl")
    evaluation = {"prompts": "asked.jsonl", "samples": 8}
    write_recipe(
        released,
        {"learning_rate": 1e-9, "epochs": 1, "steps": 2},
        evaluation,
        states={"layers": [0, 2]},
        release=STRICT | {"min_length": 1},
    )
    decision = night(released)
    found = {comparison.on: comparison for comparison in decision.comparisons}
    assert list(found) == ["all prompts", "dataset main", "earlier rows", "prompts", "prompts even", "prompts odd"]
    assert (decision.passed, found["dataset main"].worse, found["prompts odd"].prompts) == (False, True, 4)


def test_the_gate_and_the_evaluation_give_one_figure_for_the_same_prompts(released):
    write_recipe(released, {"epochs": 1}, {"samples": 8}, release={"samples": 8})
    overall = night(released).comparisons[0]
    predicted = released.status()["drafts"][1]["predicted"]
    assert (overall.prompts, overall.candidate) == (predicted["prompts"], pytest.approx(predicted["length"]))
    assert 1 < overall.candidate != overall.released


@pytest.mark.parametrize(
    ("draft", "states"),
    [({"type": "dspark", "depth": 1}, {}), ({"type": "mtp", "vocab_size": None}, {}), ({}, {"keep": False})],
    ids=["dspark", "mtp", "no stored states"],
)
def test_every_kind_of_draft_is_refreshed_and_compared(project, draft, states):
    write_recipe(project, draft | {"epochs": 1}, states=states, release={"tolerance": 1})
    for rows in (12, 20):
        project.data(sums(0, rows))
        pipeline = project.capture() if states.get("keep", True) else project.tokenize()
        decision = finish(project, version := pipeline.version())
    assert (version.parent, decision.released, decision.against) == ("v0001", "v0002", "v0001")
    assert decision.comparisons[0].prompts == project.status()["drafts"][1]["gate"]["comparisons"][1]["prompts"] > 1
    newest = project.status()["drafts"][1]
    assert newest["command"] in Path(newest["card"]).read_text()
    assert ("--hf-overrides" in newest["command"]) == (draft.get("type") == "mtp")  # though vLLM never ran


def test_a_first_fine_tuned_head_must_be_no_worse_than_the_one_that_the_target_ships(project, tmp_path):
    project.target = save_with_head(tmp_path / "mimo", "mimo")
    project.data(sums(0, 32))
    mtp = {"type": "mtp", "vocab_size": None, "steps": 1}
    answers = {"regenerate": True, "temperature": 0, "max_tokens": 16}
    write_recipe(project, mtp | {"epochs": 8}, answers=answers, release={"samples": 16})
    first = night(project)
    assert (first.released, first.against) == ("v0001", compare.SHIPPED)

    # A target that ships that good head, and a training that wrecks it.
    weights = project.target / "model.safetensors"
    good = load_file(Path(gate.released_folder(project.pipeline().releases()), "model.safetensors"))
    save_file(load_file(weights) | good, weights, {"format": "pt"})
    project.pipeline().store.delete("releases")
    write_recipe(
        project, mtp | {"epochs": 1, "learning_rate": 3}, answers=answers, release={"samples": 16, "tolerance": 0.01}
    )
    second = night(project)
    assert second.released is None and "worse than the target's own head on " in second.why
    assert second.comparisons[0].released == pytest.approx(first.comparisons[0].candidate)


def test_a_draft_is_withdrawn_if_vllm_refutes_it_but_not_if_vllm_fails_to_start(released):
    pipeline = released.pipeline()
    [version] = pipeline.versions()
    for served, left in ((None, "v0001"), ({"length": 1.0, "per_position": [0.0]}, None)):
        pipeline.store.replace(
            f"evaluations/{version.inputs.fingerprint}-last.json", EvaluationReport(served=served, problems=["No."])
        )
        gate.withdraw_if_refuted(pipeline, version)
        assert pipeline.releases().pointer.released == left
    with pytest.raises(UserError, match=r"v0001 was refused\. It failed in vLLM"):
        gate.released_folder(pipeline.releases())


def test_a_lost_decision_is_made_again_and_a_damaged_draft_is_never_named(released, cli):
    released.pipeline().store.delete("releases/demo/000001.json")
    assert cli("release", "demo.yaml")[:2] == (1, "")
    assert night(released).released == "v0001"
    weights = Path(cli("release", "demo.yaml")[1].strip(), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[::-1])
    assert cli("release", "demo.yaml")[:2] == (1, "")


def test_pushing_is_asked_for_private_and_follows_the_pointer(released, monkeypatch):
    def pushed(number):
        weights = Path(released.status()["drafts"][number]["path"], "model.safetensors")
        return served.files["acme/draft"]["model.safetensors"] == weights.read_bytes()

    with hub() as served:
        released.data(sums(0, 68))
        night(released)
        assert not served.private
        write_recipe(released, release={"push": "acme/draft"})
        night(released)
        assert served.private == {"acme/draft": True} and pushed(1)
        assert sorted(served.files["acme/draft"]) == ["README.md", "config.json", "model.safetensors"]
        card = served.files["acme/draft"]["README.md"].decode()
        assert '"model": "acme/draft"' in card and "eagle3" in yaml.safe_load(card.split("---")[1])["tags"]
        gate.set_release(released.pipeline(), None)
        assert pushed(0)

        served.private["acme/draft"] = False
        with pytest.raises(UserError, match=r"v0002 is released, but not pushed\. acme/draft is public"):
            gate.set_release(released.pipeline(), "v0002")
        assert pushed(0)
        write_recipe(released, release={"push": "acme/draft", "private": False})
        with monkeypatch.context() as patch, pytest.raises(UserError, match="Cannot push") as refused:
            patch.setenv("HF_TOKEN", "hf_not_the_right_one")
            night(released)
        assert "hf_not" not in str(refused.value)
        night(released)
        assert pushed(1)


def test_a_withdrawn_first_release_leaves_the_hub(released):
    with hub() as served:
        write_recipe(released, release={"push": "acme/draft"})
        night(released)
        pipeline = released.pipeline()
        [version] = pipeline.versions()
        refuted = EvaluationReport(served={"length": 1.0, "per_position": [0.0]}, problems=["No."])
        pipeline.store.replace(f"evaluations/{version.inputs.fingerprint}-last.json", refuted)
        gate.withdraw_if_refuted(pipeline, version)
        assert list(served.files["acme/draft"]) == ["README.md"]
        assert b"withdrawn" in served.files["acme/draft"]["README.md"]


def test_undoing_an_edit_undoes_the_withdrawal_that_it_caused(twice_released):
    for min_length, expected in ((12, "v0001"), (1, "v0002")):
        write_recipe(twice_released, release={"min_length": min_length})
        twice_released.run()
        status = twice_released.status()
        assert (status["released"], status["drafts"][-1]["gate"]["passed"]) == (expected, expected == "v0002")
    assert twice_released.run() == 0
