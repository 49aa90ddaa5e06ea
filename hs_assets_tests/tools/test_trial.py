import os
import sys

import pytest

from hs_assets.defs.local.instance import local_instance
from hs_assets.recipe.metrics import MetricSettings
from hs_assets.store.artifacts import Artifact
from hs_assets.tools.trial import trial_of
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.endpoint import endpoint
from hs_assets_tests.support.nights import night, write_recipe
from hs_assets_tests.support.tiny import sums


@pytest.fixture
def listener():
    """A URL, and the paths of the requests that it has received."""
    received = []
    with endpoint(lambda path, *_: received.append(path) or (200, {})) as url:
        yield url, received


def written(project):
    """The store's files, with the time of each. A trial holds a lease while it runs."""
    return {file: file.stat().st_mtime_ns for file in project.store.rglob("*") if "leases" not in file.parts}


@pytest.mark.slow
def test_a_trial_takes_a_few_rows_through_and_leaves_the_recipes_own_state_alone(project, cli, listener):
    def state():
        with local_instance() as instance:
            runs = len(instance.get_runs())
        return runs, project.status(), written(project)

    url, received = listener
    project.data(sums(0, 100))
    project.recipe(dataset={"chunk_rows": 64}, release={"webhook": url}, monitor={"metrics_url": url})
    project.run(until="tokens")
    before = state()
    status, output, _ = cli("run", "demo.yaml", "--trial")
    assert status == 0
    assert all(text in output for text in ("48 read", "trials/demo", "predicted:", "The trial passed"))
    assert (state(), received) == (before, [])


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


def test_a_trial_reaches_nothing_that_the_recipe_reports_to(project, monkeypatch):
    project.data(sums(0, 2))
    project.recipe(
        release={"webhook": "$HOOK", "push": "owner/draft"},
        monitor={"metrics_url": "$METRICS"},
        metrics={"wandb": "drafts", "mlflow": "drafts"},
    )
    with trial_of(project.pipeline(), "demo") as trial:
        recipe = trial.pipeline.recipe
    assert not any([recipe.release.webhook, recipe.release.push, recipe.monitor.metrics_url])
    assert recipe.metrics == MetricSettings()
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UserError, match=r"metrics\.mlflow needs its library"), trial_of(project.pipeline(), "demo"):
        pass


def test_a_trial_starts_from_the_real_version_or_refuses_it_as_a_run_does(project, cli):
    draft = {"type": "dflash", "depth": 1, "steps": 3, "epochs": 1}
    project.data(sums(0, 12))
    write_recipe(project, draft, {"samples": 2}, release={"samples": 2})
    night(project)
    weights = project.pipeline().versions()[0].inputs.draft(project.pipeline().store).read("model.safetensors")
    before = written(project)

    write_recipe(project, draft | {"start": "v1"})
    with trial_of(project.pipeline(), "demo") as trial:
        assert Artifact(trial.pipeline.store, trial.pipeline.start()).read("model.safetensors") == weights
    refusals = {
        "has no version 'v0099'": {"start": "v0099"},
        "v1 drafts 3 tokens at most": {"start": "v1", "steps": 5},
    }
    for message, keys in refusals.items():
        write_recipe(project, draft | keys)
        status, _, error = cli("run", "demo.yaml", "--trial")
        assert (status, message in error) == (1, True)
        assert written(project) == before
        assert error == cli("run", "demo.yaml")[2]
        before = written(project)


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
