"""The Jobs that a recipe asks for, as dagster-k8s builds them. The cluster suite runs them."""

import pytest
from dagster_k8s import K8sRunLauncher
from dagster_k8s.job import DagsterK8sJobConfig, construct_dagster_k8s_job, get_user_defined_k8s_config

from hs_assets.defs.k8s.one_off import one_off_job
from hs_assets.defs.recipes import definitions_for
from hs_assets.recipe import load_recipe
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.daemon import repository
from hs_assets_tests.support.tiny import ROOT

NPU = "huawei.com/Ascend910"


def ops(folder):
    return {asset.key.path[-1]: asset.op for asset in definitions_for(folder).assets}


def job(op):
    config = DagsterK8sJobConfig(job_image="image", dagster_home="/home")
    return construct_dagster_k8s_job(config, [], "step", get_user_defined_k8s_config(op.tags)).spec


def test_each_stage_gets_its_own_pod_and_only_gpu_stages_get_gpus(project):
    toleration = {"key": "npu", "value": True, "effect": "NoExecute", "tolerationSeconds": 30}
    cluster = {
        "gpus": {"states": 4, "draft": 8},
        "gpu_resource": NPU,
        "memory": {"states": "64Gi", "tokens": "2Gi"},
        "cpus": 0.5,
        "shared_memory": {"draft": "32Gi"},
        "node_selector": {"pool": "npu"},
        "tolerations": [toleration],
        "max_hours": {"states": 2},
    }
    project.recipe(cluster=cluster, answers={"regenerate": True})
    stages = ops(project.folder)
    pods = {stage: job(op).template.spec for stage, op in stages.items()}
    limits = {stage: getattr(pod.containers[0].resources, "limits", None) or {} for stage, pod in pods.items()}
    gpus = {stage: int(limits[stage][NPU]) for stage in limits if NPU in limits[stage]}
    assert gpus == {"answers": 4, "states": 4, "draft": 8, "evaluation": 4, "release": 4}
    assert {stage for stage, op in stages.items() if op.pool == "gpu"} == set(gpus)
    assert {stage for stage, pod in pods.items() if pod.node_selector == {"pool": "npu"}} == set(gpus)
    assert {stage for stage, pod in pods.items() if pod.tolerations} == set(gpus)
    assert [(one.value, one.toleration_seconds) for one in pods["states"].tolerations] == [("true", 30)]
    assert str(pods["states"].containers[0].resources.requests["cpu"]) == "0.5"
    assert (limits["states"]["memory"], limits["tokens"]) == ("64Gi", {"memory": "2Gi"})
    assert [pods[stage].volumes[0].empty_dir.size_limit for stage in ("states", "draft")] == ["8Gi", "32Gi"]
    assert (job(stages["states"]).backoff_limit, job(stages["states"]).active_deadline_seconds) == (0, 7200)
    assert job(stages["version"]).active_deadline_seconds is None  # it may wait for a week of training
    assert not any(op.retry_policy for op in stages.values())
    runs = {one.name.split("__")[0]: one for one in repository(project.folder).get_all_jobs()}
    assert job(runs["tokens"]).template.spec == pods["tokens"] and not runs["states"].tags  # its run has no GPU


def test_queue_priority_affinity_and_extra_resources_reach_only_their_stages(project):
    anti = {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]}
    cluster = {
        "labels": {"kueue.x-k8s.io/queue-name": "gpus", "spot": True, "team": 7},
        "annotations": {"tokens": {"example.com/note": "any text: é"}},
        "priority_class": {"draft": "high"},
        "affinity": {"podAntiAffinity": anti},
        "extra_resources": {"draft": {"rdma/ib": 1, "hugepages-2Mi": "4Gi"}},
    }
    project.recipe(cluster=cluster)
    templates = {stage: job(op).template for stage, op in ops(project.folder).items()}
    draft, states, tokens = (templates[stage] for stage in ("draft", "states", "tokens"))
    assert {"kueue.x-k8s.io/queue-name": "gpus", "spot": "true", "team": "7"}.items() <= states.metadata.labels.items()
    assert "spot" not in tokens.metadata.labels and tokens.spec.affinity is None
    assert (tokens.metadata.annotations, draft.metadata.annotations) == (cluster["annotations"]["tokens"], None)
    assert (draft.spec.priority_class_name, states.spec.priority_class_name) == ("high", None)
    (term,) = states.spec.affinity.pod_anti_affinity.required_during_scheduling_ignored_during_execution
    assert term.topology_key == "zone"
    resources = draft.spec.containers[0].resources
    assert resources.limits == resources.requests == {"rdma/ib": "1", "hugepages-2Mi": "4Gi", "nvidia.com/gpu": "1"}


def test_a_trial_gets_the_pod_of_the_stage_with_the_most_gpus(project, monkeypatch):
    monkeypatch.setattr("kubernetes.config.load_incluster_config", lambda: None)
    cluster = {"gpus": {"states": 2, "draft": 16}, "memory": {"draft": "1Ti"}}
    launcher = K8sRunLauncher("runs", "instance", dagster_home="/home", job_image="image", job_namespace="drafts")
    manifest = one_off_job("trial", load_recipe(project.recipe(cluster=cluster)), launcher)
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    assert container["command"] == ["hs-assets", "run", "--trial", str(project.folder / "demo.yaml")]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8", "memory": "1Ti"}
    assert manifest["metadata"]["namespace"] == "drafts" and "dagster/run-id" not in manifest["metadata"]["labels"]


def test_gpus_follow_vllms_parallelism_and_a_server_needs_none(project):
    states = {"engine_args": {"tensor_parallel_size": 4, "pipeline_parallel_size": 2}}
    recipe = load_recipe(project.recipe(states=states, answers={"regenerate": True, "url": "http://127.0.0.1:1/v1"}))
    assert [recipe.gpus(stage) for stage in ("tokens", "answers", "states", "draft", "evaluation")] == [0, 0, 8, 1, 8]


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"cluster": {"gpus": {"stats": 1}}}, "Did you mean 'states'"),
        ({"cluster": {"gpus": {"tokens": 1}}}, "not 'tokens'"),
        ({"cluster": {"memory": 64}}, "such as 64Gi"),
        ({"cluster": {"memory": {"draft": "64GB"}}}, "'cluster.memory.draft'"),
        ({"cluster": {"tolerations": [{"efect": "NoSchedule"}]}}, "only key, operator"),
        ({"cluster": {"labels": {"dagster/run-id": "x"}}}, "set by hs-assets or by Dagster"),
        ({"cluster": {"labels": {"team": "two words"}}}, "the label 'team' with at most 63"),
        ({"cluster": {"annotations": {"a b": "c"}}}, "does not allow the key 'a b'"),
        ({"cluster": {"affinity": {"draft": {"nodeAfinity": {}}}}}, "only nodeAffinity"),
        ({"cluster": {"extra_resources": {"memory": "1Gi"}}}, "no extra resource"),
        ({"cluster": {"extra_resources": {"rdma/ib": 0.5}}}, "whole number"),
        ({"cluster": {"priority_class": "High"}}, "cluster.priority_class"),
        ({"cluster": {"chunks_per_op": 0}}, "cluster.chunks_per_op"),
        ({"cluster": {"chunk_per_op": 2}}, "Did you mean 'chunks_per_op'"),
        ({"automation": {"timezone": "Mars/Olympus"}}, "Europe/Berlin"),
    ],
)
def test_a_mistake_is_named(project, section, words):
    with pytest.raises(UserError, match=words):
        load_recipe(project.recipe(**section))


def test_every_recipe_that_we_ship_loads():
    definitions = definitions_for(ROOT / "recipes")
    assert not definitions.metadata
    repository(ROOT / "recipes").load_all_definitions()
    drafts = [asset for asset in definitions.assets if asset.key.path[-1] == "draft"]
    assert len(drafts) == len(list((ROOT / "recipes").glob("*.yaml"))) >= 3
    assert all(job(asset.op) for asset in definitions.assets)


def test_an_empty_folder_still_has_the_sensor_that_notices_a_first_recipe(tmp_path):
    assert repository(tmp_path).has_sensor_def("reconcile")


@pytest.mark.parametrize(
    ("states", "ranks", "gpus"),
    [({}, 4, 4), ({}, 16, None), ({"keep": False, "gpus": [2, 3, 4, 5]}, 2, 6), ({"keep": False}, 2, 2), ({}, 0, None)],
)
def test_the_drafts_op_has_gpus_for_its_ranks_and_engines_unless_it_only_watches_nodes(project, states, ranks, gpus):
    project.recipe(states=states, cluster={"gpus": {"draft": ranks}})
    resources = job(ops(project.folder)["draft"]).template.spec.containers[0].resources
    assert (getattr(resources, "limits", None) or {}).get("nvidia.com/gpu") in (gpus, str(gpus))
