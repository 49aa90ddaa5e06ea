"""What the chart renders, for the values that the installed release does not use."""

import json
import subprocess

import pytest
import yaml

from hs_assets_tests.cluster.release import CHART
from hs_assets_tests.support.tiny import ROOT

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def render(**values):
    values = json.dumps({"image": {"repository": "team/hs-assets"}} | values)
    done = subprocess.run(["helm", "template", "hs", CHART, "-f", "-"], input=values, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr)
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(done.stdout) if item}


def of_kind(objects, *kinds):
    return {name: item for (kind, name), item in objects.items() if kind in kinds}


def test_by_default_nothing_is_exposed_and_each_service_leads_to_its_pod():
    objects = render()
    assert not of_kind(objects, "Ingress", "ClusterRole", "ClusterRoleBinding")
    pods = {name: item["spec"]["template"] for name, item in of_kind(objects, "Deployment", "StatefulSet").items()}
    for name, service in of_kind(objects, "Service").items():
        spec = service["spec"]
        assert spec["type"] == "ClusterIP"
        assert [n for n, pod in pods.items() if spec["selector"].items() <= pod["metadata"]["labels"].items()] == [name]
        assert pods[name]["spec"]["containers"][0]["ports"] == [{"containerPort": spec["ports"][0]["port"]}]
    guarded = objects["NetworkPolicy", "hs-private"]["spec"]["podSelector"]["matchLabels"]
    launcher = yaml.safe_load(objects["ConfigMap", "hs-instance"]["data"]["dagster.yaml"])["run_launcher"]["config"]
    for labels in (launcher["labels"], *(pod["metadata"]["labels"] for pod in pods.values())):
        assert guarded.items() <= labels.items()


def test_the_store_is_a_volume_that_outlives_the_release_unless_it_has_a_url():
    objects = render()
    assert objects["PersistentVolumeClaim", "hs-store"]["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    mounts = objects["Deployment", "hs-code"]["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    assert objects["ConfigMap", "hs-env"]["data"]["HS_ASSETS_PROJECT"].endswith("/hs")
    assert objects["ConfigMap", "hs-env"]["data"]["HS_ASSETS_STORE"] in [mount["mountPath"] for mount in mounts]
    assert not of_kind(render(store={"url": "s3://b/f"}, modelCache={"enabled": False}), "PersistentVolumeClaim")


def test_an_external_database_replaces_the_embedded_one():
    objects = render(postgresql={"host": "db.internal", "existingSecret": "db"})
    assert not of_kind(objects, "StatefulSet", "Secret")
    assert "dagster@db.internal:5432/dagster" in objects["ConfigMap", "hs-instance"]["data"]["dagster.yaml"]
    assert objects["ConfigMap", "hs-env"]["data"]["PGTZ"] == "UTC"  # or, west of it, no failed run would be counted


def test_gc_deletes_nothing_unless_it_is_told_to():
    (container,) = render()["CronJob", "hs-gc"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    assert container["command"] == ["hs-assets", "gc"]


def test_every_volume_is_checked_as_the_user_and_groups_that_runs_have():
    objects = render(data={"existingClaim": "data"}, supplementalGroups=[2000000])
    pod = objects["Job", "hs-check-storage"]["spec"]["template"]["spec"]
    checked = " ".join(pod["containers"][0]["command"])
    assert checked.endswith("--read /hs-assets/data --write /hs-assets/models --write /hs-assets/store")
    launcher = yaml.safe_load(objects["ConfigMap", "hs-instance"]["data"]["dagster.yaml"])["run_launcher"]["config"]
    assert launcher["run_k8s_config"]["pod_spec_config"]["securityContext"] == pod["securityContext"]
    assert pod["securityContext"]["supplementalGroups"] == [2000000]


def test_a_recipe_arrives_as_it_was_written():
    texts = {file.stem: file.read_text() for file in (ROOT / "recipes").glob("*.yaml")}
    texts["template"] = "target: {model: m, template_options: {note: '{{ not for Helm }} é'}}\n"
    data = render(recipes=texts)["ConfigMap", "hs-recipes"]["data"]
    assert data == {f"{name}.yaml": text for name, text in texts.items()}


def test_a_variable_arrives_as_it_was_written():
    data = render(env={"NCCL_BUFFSIZE": 8388608, "ON": True, "TEXT": 'a "b"'})["ConfigMap", "hs-env"]["data"]
    assert [data[name] for name in ("NCCL_BUFFSIZE", "ON", "TEXT")] == ["8388608", "true", 'a "b"']


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "image.repository"),
        ({"image": {"repository": "x", "tag": "latest"}}, "/image/tag"),
        ({"recipes": {"kimi-k2": {"5": "as --set-file splits a name"}}}, "target"),
        ({"recipe": {}}, "'recipe' not allowed"),
        ({"store": {"url": "s3://key:hunter2@bucket"}}, "holds a password"),
        ({"env": {"HF_TOKEN": "hunter2"}}, "looks like a credential"),
        ({"postgresql": {"host": "db"}}, "existingSecret"),
        ({"runs": {"labels": {"dagster/run-id": "x"}}}, "dagster/run-id"),
        ({"runs": {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": []}}}}}, "Use runs.nodeSelector"),
    ],
)
def test_bad_values_are_refused(values, message):
    with pytest.raises(ValueError, match=message) as refusal:
        render(**values)
    assert "hunter2" not in str(refusal.value)
