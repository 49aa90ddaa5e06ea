"""Which steps keep their GPUs on Kubernetes. These tests are here for the fixtures that have a release."""

import shutil

import dagster as dg

from hs_assets.defs import keys, queries
from hs_assets.defs.k8s.config import op_tags
from hs_assets.defs.k8s.gpu_need import config_without_gpus
from hs_assets_tests.support.tiny import sums


def keeps_gpus(project, stage, partition):
    pipeline = project.pipeline()
    (source,) = pipeline.sources
    step = keys.asset_key(stage, pipeline.recipe, source if stage == "states" else None).to_python_identifier()
    run = dg.DagsterRun("job", tags={queries.PARTITION: partition})
    with dg.DagsterInstance.ephemeral() as instance:
        instance.add_dynamic_partitions(keys.chunk_partitions(source), [chunk.key for chunk in pipeline.chunks(source)])
        config = config_without_gpus(step, op_tags(pipeline.recipe, stage), run, instance)
    if config:
        assert not config["container_config"] and not config["pod_spec_config"]
    return config is None


def test_a_step_keeps_its_gpus_only_if_its_result_is_missing(released):
    steps = {"states": "000000", "draft": "v0001", "evaluation": "v0001", "release": "v0001"}
    assert [stage for stage, partition in steps.items() if keeps_gpus(released, stage, partition)] == []
    for folder in ("states", "drafts", "evaluations"):
        shutil.rmtree(released.store / folder)
    assert all(keeps_gpus(released, stage, steps[stage]) for stage in ("states", "draft", "evaluation"))


def test_the_gate_keeps_its_gpus_only_if_it_has_a_release_to_compare_with(twice_released):
    shutil.rmtree(twice_released.store / "reports")
    assert keeps_gpus(twice_released, "release", "v0002")
    twice_released.pipeline().store.delete("releases")
    assert not keeps_gpus(twice_released, "release", "v0001")


def test_a_step_whose_need_is_unknown_keeps_its_gpus(project):
    project.data(sums(0, 8))
    project.recipe()
    assert keeps_gpus(project, "draft", "v0001")
