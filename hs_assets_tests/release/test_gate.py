"""What moves the pointer, and what does not."""

import shutil
from pathlib import Path

import dagster as dg
import pytest
import yaml
from safetensors.torch import load_file, save_file

from hs_assets.defs.instance import dagster_home, local_instance
from hs_assets.errors import UserError
from hs_assets.evaluation.reports import Report
from hs_assets.release import gate
from hs_assets_tests.defs.daemon import AT_ONCE, Daemon
from hs_assets_tests.drafts.heads import save_with_head
from hs_assets_tests.release.hub import hub
from hs_assets_tests.release.nights import diverge, finish, night, planned, write_recipe
from hs_assets_tests.tiny import sums


def test_a_wrecked_night_is_not_released_and_its_rows_are_still_new_the_next(released, cli, monkeypatch):
    first = released.status()["drafts"][0]["path"]
    released.data(sums(0, 96))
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

    released.data(sums(0, 100))
    version = planned(released)
    assert (version.parent, version.inputs.refresh.new_rows) == ("v0001", 36)
    assert finish(released, version).released == "v0003"
    assert cli("release", "demo.yaml", "--set", "v2")[0] == 0
    assert [draft["released"] for draft in released.status()["drafts"]] == [False, True, False]


def test_a_draft_that_cannot_pay_is_said_to(released):
    assert released.pipeline().releases().pointer.why == "No draft was released before it."
    write_recipe(released, {"learning_rate": 1e-9, "epochs": 1}, name="untrained")
    decision = finish(released, released.capture("untrained").version(), "untrained")
    assert decision.passed and "it will hardly speed the target up" in decision.why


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
    write_recipe(released, release={"tolerance": 1})
    assert night(released).why == "Its draft was rolled back."
    assert cli("release", "demo.yaml")[1] == f"{first}\n"
    pipeline = released.pipeline()
    assert {pipeline.store.url(path) for path in pipeline.kept()} == {str(Path(own).parent) for own in (first, second)}

    gate.move(pipeline, "v0002")
    released.data(sums(0, 84))
    in_training = planned(released)
    gate.move(pipeline, None)
    decision = finish(released, in_training)
    assert (decision.released, decision.why) == ("v0001", "It was trained on from v0002, which was rolled back.")


def test_a_rollback_during_the_comparison_is_not_overwritten(released, monkeypatch):
    from hs_assets.release.contest import Contest

    released.data(sums(0, 68))
    night(released)
    released.data(sums(0, 72))
    version, real, moves = planned(released), Contest.run, [None]

    def run(contest):
        while moves:
            gate.move(released.pipeline(), moves.pop())
        return real(contest)

    monkeypatch.setattr(Contest, "run", run)
    assert finish(released, version).released == "v0001"


def test_drafts_of_other_layers_are_compared_on_the_targets_answers_too(released):
    released.data([row | {"category": ("even", "odd")[n % 2]} for n, row in enumerate(sums(500, 508))], "asked.jsonl")
    evaluation = {"prompts": "asked.jsonl", "max_tokens": 12}
    write_recipe(released, {"learning_rate": 1e-9, "epochs": 1, "steps": 2}, evaluation, states={"layers": [0, 2]})
    decision = night(released)
    found = {own.on: own for own in decision.comparisons}
    assert list(found) == ["all prompts", "dataset main", "earlier rows", "prompts even", "prompts odd"]
    assert (decision.passed, found["dataset main"].worse, found["prompts odd"].prompts) == (False, True, 4)
    stored = gate.facts_of(released.pipeline(), released.pipeline().versions()[0])["findings"].groups["dataset main"]
    assert found["dataset main"].released == pytest.approx(1 + sum(stored["per_position"][:2]), rel=0.02)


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
    write_recipe(project, mtp | {"epochs": 8})
    first = night(project)
    assert (first.released, first.against) == ("v0001", gate.SHIPPED)

    # A target that ships that good head, and a training that wrecks it.
    weights = project.target / "model.safetensors"
    good = load_file(Path(gate.released_folder(project.pipeline()), "model.safetensors"))
    save_file(load_file(weights) | good, weights, {"format": "pt"})
    project.pipeline().store.delete("releases")
    write_recipe(project, mtp | {"epochs": 1, "learning_rate": 3})
    second = night(project)
    assert second.released is None and second.why.startswith("It is worse than the target's own head on ")
    assert second.comparisons[0].released == pytest.approx(first.comparisons[0].candidate)


def test_a_draft_is_withdrawn_if_vllm_refutes_it_but_not_if_vllm_fails_to_start(released):
    pipeline = released.pipeline()
    [version] = pipeline.versions()
    for served, left in ((None, "v0001"), ({"length": 1.0, "per_position": [0.0]}, None)):
        pipeline.store.replace(
            f"evaluations/{version.inputs.fingerprint}-last.json", Report(served=served, problems=["No."])
        )
        gate.withdraw_if_refuted(pipeline, version)
        assert pipeline.releases().pointer.released == left
    with pytest.raises(UserError, match=r"v0001 was refused\. It failed in vLLM"):
        gate.released_folder(pipeline)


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
        gate.move(released.pipeline(), None)
        assert pushed(0)

        served.private["acme/draft"] = False
        with pytest.raises(UserError, match=r"v0002 is released, but not pushed\. acme/draft is public"):
            gate.move(released.pipeline(), "v0002")
        assert pushed(0)
        write_recipe(released, release={"push": "acme/draft", "private": False})
        with monkeypatch.context() as patch, pytest.raises(UserError, match="Cannot push") as refused:
            patch.setenv("HF_TOKEN", "hf_not_the_right_one")
            night(released)
        assert "hf_not" not in str(refused.value)
        night(released)
        assert pushed(1)
