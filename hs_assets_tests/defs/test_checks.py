"""The asset checks, as Dagster shows them."""

import dagster as dg
import pytest

from hs_assets.defs import keys
from hs_assets.defs.local.instance import local_instance
from hs_assets.engines.torch.capture import TorchForward
from hs_assets.utils.errors import CheckFailed
from hs_assets_tests.support.tiny import sums


def test_the_asset_check_fails_for_zero_states_and_then_passes_with_its_figures(project, monkeypatch):
    project.data(sums(0, 12))
    project.recipe(states={"engine": "torch"})
    pipeline = project.pipeline()
    asset = keys.asset_key("states", pipeline.recipe, *pipeline.sources)

    def latest():
        with local_instance() as instance:
            check = instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(asset, "capture_check"))
            return check.evaluation, [
                r.asset_materialization for r in instance.fetch_materializations(asset, 9).records
            ]

    real = TorchForward.__call__
    with monkeypatch.context() as patch, pytest.raises(CheckFailed):
        patch.setattr(TorchForward, "__call__", lambda self, samples: real(self, samples) * 0)
        project.run(until="states")
    check, chunks = latest()
    assert (check.passed, chunks) == (False, [])
    assert "zero" in check.description

    project.run(until="states")
    check, chunks = latest()
    assert check.passed and len(chunks) == 2
    worst = max(chunk.metadata["capture_check_logprob_error"].value for chunk in chunks)
    assert check.metadata["logprob_error"].value == worst < chunks[0].metadata["capture_check_logprob_bound"].value


def test_the_served_check_does_not_pass_where_vllm_did_not_run(project):
    project.data(sums(0, 8))
    project.recipe(evaluation={"serve": False})
    project.run(until="evaluation")
    key = dg.AssetCheckKey(keys.asset_key("evaluation", project.pipeline().recipe), "served_check")
    with local_instance() as instance:
        check = instance.get_latest_asset_check_evaluation_record(key).evaluation
    assert (check.passed, check.severity) == (False, dg.AssetCheckSeverity.WARN)
    assert "not run" in check.description
