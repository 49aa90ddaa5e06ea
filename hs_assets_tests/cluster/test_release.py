"""The chart on a real control plane, with the real stages. The tests share one release, and run in this order."""

import json
import re
import sys
from collections import Counter

import pytest
import safetensors.torch
import torch
import yaml
from kubernetes import client

from benchmarks.servers.processes import LOOPBACK
from hs_assets_tests.cluster.node import RDMA
from hs_assets_tests.cluster.release import CHART, NAME, NAMESPACE, SERVICES, STORE
from hs_assets_tests.support.training import assert_same

LOAD = "Loading the target"
STAGES = ("source", "conversations", "tokens", "states", "draft", "evaluation", "release")
QUEUE = "kueue.x-k8s.io/queue-name"
NO_DISRUPTION = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
IN_GPU_POOL = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "pool", "operator": "In", "values": ["gpu"]}]}]}
FLEET = {
    "labels": {QUEUE: "gpus"},
    "annotations": {"states": {"karpenter.sh/do-not-disrupt": False}},
    "priority_class": {"draft": "high"},
    "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": IN_GPU_POOL}},
    "extra_resources": {"draft": {RDMA: 1}},
}


def chunks(count):
    return [f"{number:06d}" for number in range(count)]


def states_requests(s3, since):
    """("computed" or "committed", digest) for each write of states that the store took, in order."""
    for method, path, _, status in s3.requests[since:]:
        found = re.search(r"/states/\w+/(\w+)/(manifest\.json|\w+/part-00000)", path)
        if found and method == "PUT" and status == 200:
            yield "committed" if found[2] == "manifest.json" else "computed", found[1]


def wait_for_draft(release, name, version, failures=0):
    """`failures` is the number of runs that have been made to fail so far."""

    def evaluated():
        failed = [run["id"] for run in release.runs() if run["status"] == "FAILURE"]
        assert len(failed) <= failures, release.messages(failed[-1])
        return version in release.materialized(name, "release")

    release.wait(f"{version} of {name}", evaluated)
    release.wait_until_idle()
    status = release.status(name)
    assert all(stage["done"] == stage["total"] for stage in status["stages"].values()), status
    draft = status["drafts"][-1]
    assert (draft["version"], draft["released"]) == (version, True)
    assert draft["path"].startswith(f"s3://{STORE}/drafts/")
    assert release.s3.fs.size(f"{draft['path']}/model.safetensors") > 0
    return status


def test_a_dropped_file_becomes_a_gpu_job_for_each_chunk_and_a_draft_in_s3(release, s3):
    s3.allow(0)
    release.set_recipe("single", checks=True, **FLEET)
    release.drop("single", 0, chunks=4)

    def saturated():
        statuses = Counter(run["status"] for run in release.runs())
        assert not statuses["FAILURE"], release.messages(release.runs()[-1]["id"])
        return len(set(s3.held)) == 2 and release.unschedulable() and statuses["QUEUED"] == 1

    # The pool of three holds the fourth run back, and the scheduler the third step.
    release.wait("two steps at work, one without a GPU and a run queued", saturated)
    assert "Insufficient nvidia.com/gpu" in release.unschedulable()[0]
    s3.allow()

    status = wait_for_draft(release, "single", "v0001")
    assert status["rows"]["kept"] == 16
    assert release.materialized("single", "states") == chunks(4)
    stages = Counter(pod.labels["hs-assets/stage"] for pod in release.pods())
    assert stages == {"states": 4, "draft": 1, "evaluation": 1}  # a first release compares nothing, so it takes no GPU
    assert release.node.most_gpus == 2
    assert all("dagster/sensor_name" in run["tags"] for run in release.runs())


def test_the_jobs_of_those_runs_had_the_settings_of_the_chart_and_of_their_stage(release):
    (draft,), (gate,), states = release.pods("draft"), release.pods("release"), release.pods("states")[0]
    run = release.run_pod_of(draft)
    for pod, queue in [(draft, "gpus"), (states, "gpus"), (gate, None), (run, None)]:
        for labels in (pod.labels, release.job_of(pod).metadata.labels):
            assert (labels["team"], labels.get(QUEUE)) == ("drafts", queue)
        affinity = release.api.api_client.sanitize_for_serialization(pod.spec.spec.affinity)
        assert affinity == (FLEET["affinity"] if queue else None)
    assert all(NO_DISRUPTION.items() <= pod.spec.metadata.annotations.items() for pod in (run, draft))
    assert states.spec.metadata.annotations["karpenter.sh/do-not-disrupt"] == "false"
    assert [pod.spec.spec.priority for pod in (draft, states, run)] == [2, 1, 1]
    assert [pod.spec.spec.containers[0].resources.limits.get(RDMA) for pod in (draft, states)] == ["1", None]
    assert {(pod.labels["team"], pod.spec.spec.priority) for pod in release.services()} == {("platform", 2)}
    assert draft.environment["HS_ASSETS_COMPILE_CACHE"].startswith(draft.environment["HF_HUB_CACHE"])


def test_the_release_reaches_vllms_pod_from_s3_and_its_report_is_served(release, s3):
    """The example Deployment, with this cluster's names. A command that reads the draft stands in for vLLM."""
    folder, since = release.node.mounts / "draft", len(s3.requests)
    text = (CHART / "examples/vllm.yaml").read_text()
    for name, ours in {"/draft": folder, "support": "single", "my-bucket/store": STORE, "store-reader": "s3"}.items():
        text = text.replace(name, str(ours))
    deployment, *services = yaml.safe_load_all(text)
    deployment["spec"]["replicas"] = 1
    template = deployment["spec"]["template"]
    template["metadata"]["labels"]["app.kubernetes.io/component"] = "vllm"
    (init,), (vllm,) = template["spec"]["initContainers"], template["spec"]["containers"]
    init["env"] += [{"name": name, "value": value} for name, value in s3.settings.items()]
    loaded = json.loads(vllm["command"][-1])["model"]
    vllm["command"] = ["sh", "-ec", 'cp "$0/model.safetensors" served; exec sleep 600', loaded]
    vllm["readinessProbe"] = {"exec": {"command": ["cmp", f"{loaded}/model.safetensors", f"{folder.parent}/served"]}}
    apps = client.AppsV1Api(release.api.api_client)
    apps.create_namespaced_deployment(NAMESPACE, deployment)
    for service in services:
        release.api.create_namespaced_service(NAMESPACE, service, dry_run="All")

    def is_ready():
        assert not any(pod.restarts for pod in release.pods_of("vllm")), release.pods_of("vllm")[0].log.read_text()
        return any(pod.ready for pod in release.pods_of("vllm"))

    release.wait("vLLM's pod", is_ready)
    apps.delete_namespaced_deployment("vllm", NAMESPACE)
    assert any(method == "GET" and path.endswith("/model.safetensors") for method, path, *_ in s3.requests[since:])
    (draft,) = release.status("single")["drafts"]
    assert (folder.parent / "served").read_bytes() == s3.fs.cat(f"{draft['path']}/model.safetensors")

    report = release.session.get(f"http://{LOOPBACK}:{release.values['reports']['port']}/single/v0001", timeout=60)
    assert "Released" in report.text and report.content.endswith(s3.fs.cat(draft["report"])[-2000:])
    release.wait("its GPU to be free", lambda: all(pod.ended for pod in release.pods_of("vllm")))


def test_the_scheduled_gc_frees_what_a_dead_writer_left_while_a_plan_runs_as_a_job(release, s3):
    def schedule(cron):
        release.values["gc"]["schedule"] = cron
        release.upgrade()

    chunk = s3.fs.glob(f"{STORE}/states/*/*/manifest.json")[0].removesuffix("/manifest.json")
    orphan, far_off = f"{chunk}/{'0' * 16}/part-00000.safetensors", release.values["gc"]["schedule"]
    s3.fs.pipe_file(orphan, b"never committed")
    schedule("* * * * *")
    job = json.loads(release.execute("python3", "-m", "hs_assets.defs.k8s.one_off", "plan", "single"))
    release.batch.create_namespaced_job(NAMESPACE, job)

    assert "Freed" in release.log_of_first("gc")
    schedule(far_off)
    assert "16 rows in 4 chunks" in release.log_of_first("plan")
    assert [(pod.gpus, pod.labels[QUEUE]) for pod in release.pods_of("plan")] == [(1, "gpus")]
    assert not s3.fs.exists(orphan)
    assert all(stage["done"] == stage["total"] for stage in release.status("single")["stages"].values())


def test_an_upgrade_with_a_broken_recipe_is_refused_and_changes_nothing(release):
    sound = release.values["recipes"]["single"]
    installed = release.api.read_namespaced_config_map(f"{NAME}-recipes", NAMESPACE).data
    release.values["recipes"]["single"] = sound | {"draft": {"epoks": 1}}
    with pytest.raises(AssertionError, match="pre-upgrade hooks failed"):
        release.upgrade(checks=True)
    release.values["recipes"]["single"] = sound
    assert "unknown key 'draft.epoks'" in release.pods_of("check-recipes")[-1].log.read_text()
    assert release.api.read_namespaced_config_map(f"{NAME}-recipes", NAMESPACE).data == installed
    assert [pod.process.returncode for pod in release.pods_of("check-storage")] == [0, 0]


def test_a_tick_computes_only_new_rows(release, s3):
    def ticks():
        return [run for run in release.runs() if "dagster/schedule_name" in run["tags"]]

    before, runs_before, since = len(release.pods()), len(release.runs()), len(s3.requests)
    release.set_recipe("single", {"new_files": "nightly", "cron": "* * * * *"})

    def answered():
        """After a tick the sensor asks once whether a version is due."""
        runs, done = release.runs(), [run for run in ticks() if run["status"] == "SUCCESS"]
        later = runs[[run["id"] for run in runs].index(done[0]["id"]) :] if done else []
        return any(run["jobName"].startswith("prepare") and run["status"] == "SUCCESS" for run in later)

    release.wait("a tick with nothing new", answered)
    assert len(release.pods()) == before
    assert [draft["version"] for draft in release.status("single")["drafts"]] == ["v0001"]

    release.drop("single", 16, chunks=1)
    release.wait("the new chunk", lambda: release.materialized("single", "conversations") == chunks(5))
    assert not any(run["jobName"].startswith("source") for run in release.runs()[runs_before:])  # the sensor's
    release.set_recipe("single", {"new_files": "nightly"})
    assert wait_for_draft(release, "single", "v0002")["rows"]["kept"] == 20
    assert [pod.labels["hs-assets/stage"] for pod in release.pods()[before:]] == list(STAGES[3:])
    assert [kind for kind, _ in states_requests(s3, since)] == ["computed", "committed"]


def test_pods_that_die_cost_no_committed_chunk_and_leave_nothing_behind(release, s3):
    """One op for four chunks. Each attempt commits one more chunk, and is then ended in another way."""
    before, since = len(release.pods("states")), len(s3.requests)

    def delete_step(step):
        release.api.delete_namespaced_pod(step.name, NAMESPACE)

    def kill_step(step):
        step.process.kill()

    def kill_run(step):
        release.run_pod_of(step).process.kill()
        release.wait("the orphaned step to be deleted", lambda: step.spec.metadata.deletion_timestamp or step.ended)

    s3.allow(1)
    release.set_recipe("batched", {"max_attempts": 5}, chunks_per_op=4)
    release.drop("batched", 100, chunks=4)
    for done, fault in enumerate([delete_step, kill_step, kill_run], 1):
        release.wait(f"chunk {done}", lambda n=done: s3.held and release.materialized("batched", "states") == chunks(n))
        step = release.pods("states")[-1]
        fault(step)
        if fault is delete_step:
            release.wait("the step to be told", lambda step=step: step.deadline)
        with s3.refusing():
            release.wait(f"the step to end after {fault.__name__}", lambda step=step: step.ended)
        s3.allow(1)
        assert release.materialized("batched", "states") == chunks(done)

    assert wait_for_draft(release, "batched", "v0001", failures=3)["stages"]["states"]["done"] == 4
    s3.allow()
    assert [step.log.read_text().count(LOAD) for step in release.pods("states")[before:]] == [1, 1, 1, 1]
    committed = set()
    for kind, digest in states_requests(s3, since):
        assert digest not in committed
        committed |= {digest} if kind == "committed" else set()
    assert len(committed) == 4
    for digest in committed:  # nothing is left of the attempts that died
        files = s3.fs.glob(f"{STORE}/states/*/{digest}/*/*")
        assert len({file.split("/")[-2] for file in files}) == 1


def test_one_launch_with_the_sensor_off_takes_a_new_recipe_to_a_release(release, s3):
    """No chunk and no version exists at the launch, which is that of the UI's "Materialize all"."""
    release.stop_reconciling()
    release.wait_until_idle()
    release.set_recipe("clicked")
    release.drop("clicked", 300, chunks=2)
    release.reload_until_it_has("clicked")
    before, runs_before, since = len(release.pods()), len(release.runs()), len(s3.requests)

    launch = """mutation($p: LaunchBackfillParams!) {launchPartitionBackfill(backfillParams: $p) {
        __typename ... on LaunchBackfillSuccess {backfillId} ... on PythonError {message}}}"""
    assets = [release.asset("clicked", stage) for stage in (*STAGES, "version")]
    launched = release.ask(launch, p={"assetSelection": assets, "allPartitions": True})
    assert "backfillId" in launched, launched
    query = "query($id: String!) {partitionBackfillOrError(backfillId: $id) {... on PartitionBackfill {status}}}"

    def status():
        return release.ask(query, id=launched["backfillId"])["status"]

    for stage in ("states", "draft"):  # a wait for each, since the whole graph takes long on a busy machine
        release.wait(stage, lambda stage=stage: release.materialized("clicked", stage) or status() != "REQUESTED")
    release.wait("the backfill to end", lambda: status() != "REQUESTED")
    assert status() == "COMPLETED_SUCCESS", release.messages(release.runs()[runs_before]["id"])
    wait_for_draft(release, "clicked", "v0001", failures=3)
    assert release.materialized("clicked", "states") == chunks(2)
    assert [pod.labels["hs-assets/stage"] for pod in release.pods()[before:]] == ["states", "states", *STAGES[4:6]]
    assert Counter(kind for kind, _ in states_requests(s3, since)) == {"computed": 2, "committed": 2}
    assert not any("dagster/sensor_name" in run["tags"] for run in release.runs()[runs_before:])


def test_a_draft_trains_as_a_job_of_two_pods_and_survives_the_deletion_of_one(release, s3):
    """The earlier stages, and the same draft on one rank, are made beforehand without Dagster."""
    draft = {"epochs": 60, "batch_tokens": 100, "learning_rate": 1e-4, "optimizer": "adamw"}
    release.set_recipe("pair", {"enabled": False}, draft, gpus={"draft": 2}, gpus_per_node=1, **FLEET)
    release.drop("pair", 200, chunks=3)
    recipe, alone = release.node.mounts / "recipes/pair.yaml", release.node.mounts / "tmp/alone.pt"
    release.reload_until_it_has("pair")
    folder = release.execute(sys.executable, "-m", "hs_assets_tests.cluster.alone", recipe, alone).strip()
    run = release.materialize("pair", "draft", "v0001")

    def status():
        found = next(listed["status"] for listed in release.runs() if listed["id"] == run)
        assert found != "FAILURE", release.messages(run)
        return found

    def trainers():
        return [pod for pod in release.pods("draft") if pod.labels["dagster/run-id"] == run]

    release.wait("the first steps", lambda: status() and s3.fs.glob(f"{STORE}/metrics/{folder}/*"))
    by_index = {pod.environment["JOB_COMPLETION_INDEX"]: pod for pod in trainers()}
    assert {index: pod.gpus for index, pod in by_index.items()} == {"0": 1, "1": 1}
    assert release.job_of(by_index["0"]).metadata.labels[QUEUE] == "gpus"
    assert by_index["0"].spec.spec.containers[0].resources.limits[RDMA] == "1"
    release.api.delete_namespaced_pod(by_index["1"].name, NAMESPACE)
    release.wait("the draft", lambda: status() == "SUCCESS")
    release.wait_until_idle()

    assert release.materialized("pair", "draft") == ["v0001"] and len(trainers()) == 4
    assert "which is saved" in release.messages(run) and "Resuming after step" in release.messages(run)
    manifest = json.loads(s3.fs.cat(f"{STORE}/drafts/{folder}/manifest.json"))
    assert manifest["facts"]["ranks"] == 2 and manifest["facts"]["resumed_tokens"]
    weights = safetensors.torch.load(s3.fs.cat(f"{STORE}/drafts/{folder}/{manifest['writer']}/model.safetensors"))
    assert_same((weights, manifest["facts"]), torch.load(alone))
    assert not s3.fs.glob(f"{STORE}/meetings/*/*") and not s3.fs.glob(f"{STORE}/checkpoints/*/*/*.json")


def test_new_recipes_restarted_nothing_and_kept_the_password(release):
    services = release.services()
    assert len(services) == len(SERVICES) and not any(pod.ended for pod in services)
    password = release.node.secret(f"{NAME}-postgresql", NAMESPACE)["password"]
    assert {pod.environment.get("PGPASSWORD") or pod.environment["POSTGRES_PASSWORD"] for pod in services} == {password}


def test_no_secret_is_in_a_log_a_job_or_the_store(release, s3):
    secrets = [
        s3.credentials["AWS_SECRET_ACCESS_KEY"],
        release.node.secret(f"{NAME}-postgresql", NAMESPACE)["password"],
    ]
    texts = [log.read_text() for log in release.node.logs.iterdir()]
    texts += [release.messages(run["id"]) for run in release.runs()]
    texts += [str(release.batch.list_namespaced_job(NAMESPACE)), str(release.api.list_namespaced_config_map(NAMESPACE))]
    texts += [json.dumps(json.loads(data)) for data in s3.fs.cat(s3.fs.glob(f"{STORE}/**/*.json")).values()]
    assert not any(secret in text for secret in secrets for text in texts)


@pytest.mark.parametrize("part", ["daemon", "runs", "webserver", "code"])
def test_accounts_may_do_only_their_job(release, part):
    def may(verb, resource, group="", namespace=NAMESPACE):
        what = {"verb": verb, "resource": resource, "group": group, "namespace": namespace}
        spec = {"user": f"system:serviceaccount:{NAMESPACE}:{NAME}-{part}", "resourceAttributes": what}
        reviews = client.AuthorizationV1Api(release.api.api_client)
        return reviews.create_subject_access_review({"spec": spec}).status.allowed

    assert may("create", "jobs", "batch") == (part in ("daemon", "runs"))
    assert may("delete", "jobs", "batch")
    assert not (may("get", "secrets") or may("create", "pods") or may("list", "pods", namespace="default"))
