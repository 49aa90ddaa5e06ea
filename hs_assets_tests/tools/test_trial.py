import os

import pytest

from hs_assets.defs.local.instance import local_instance
from hs_assets.tools.trial import trial_of
from hs_assets_tests.support.tiny import sums


@pytest.mark.slow
def test_a_trial_takes_a_few_rows_through_and_leaves_the_recipes_own_state_alone(project, cli):
    def state():
        with local_instance() as instance:
            runs = len(instance.get_runs())
        files = [file for file in project.store.rglob("*") if file.name != "leases"]  # a trial holds one meanwhile
        return runs, project.status(), {file: file.stat().st_mtime_ns for file in files}

    project.data(sums(0, 100))
    project.recipe(dataset={"chunk_rows": 64})
    project.run(until="tokens")
    before = state()
    status, output, _ = cli("run", "demo.yaml", "--trial")
    assert status == 0
    assert all(text in output for text in ("48 read", "trials/demo", "predicted:", "The trial passed"))
    assert state() == before


def test_a_trial_reads_past_a_bad_head_and_fails_only_where_a_run_would(project, cli):
    bad = [{"question": f"<image> {n}", "answer": "a"} for n in range(70)]
    long = [{"question": f"{n} " + "word " * 100, "answer": "a"} for n in range(10)]
    project.recipe(tokens={"max_length": 64})
    project.data([*bad, *long, *sums(0, 100)])
    status, output, _ = cli("run", "demo.yaml", "--trial", "--until", "tokens")
    assert (status, "128 read, 48 kept" in output) == (0, True)
    project.data([*bad, *sums(0, 60)])
    assert "70 of the 130 rows" in cli("run", "demo.yaml", "--trial")[2]
    project.recipe(dataset={"max_dropped": 0.6})
    assert "130 read, 60 kept" in cli("run", "demo.yaml", "--until", "conversations")[1]


def test_a_trial_has_no_version_to_start_from(project):
    project.data(sums(0, 2))
    project.recipe(draft={"start": "v3"})
    with trial_of(project.pipeline(), "demo") as trial:
        assert trial.pipeline.start() is None


@pytest.mark.parametrize("in_home", [True, False])
def test_a_trial_gets_a_store_with_the_real_pins_and_changes_no_variable(project, tmp_path, monkeypatch, in_home):
    if not in_home:
        monkeypatch.setenv("HS_ASSETS_STORE", str(tmp_path / "elsewhere"))
    project.data(sums(0, 2))
    project.recipe()
    real = project.tokenize()
    states, variables = real.states, dict(os.environ)
    monkeypatch.setattr("hs_assets.target.pin._describe_model", lambda *_: pytest.fail("the target was pinned again"))
    with trial_of(real, "demo") as trial:
        store = trial.pipeline.store
        assert store.url("").startswith(str(trial.home if in_home else tmp_path / "elsewhere/trials/demo-"))
        assert trial.pipeline.states == states
        assert store.names("tokens") == []
        assert dict(os.environ) == variables
