"""The chart on a real control plane, with the real stages. The tests share one release, and run in this order."""

import json
import re
import sys
from collections import Counter

import pytest
import safetensors.torch
import torch
from kubernetes import client

from hs_assets_tests.cluster.release import NAME, NAMESPACE, STORE
from hs_assets_tests.support.training import assert_same

LOAD = "Loading the target"
STAGES = ("source", "conversations", "tokens", "states", "draft", "evaluation", "release")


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
    release.set_recipe("single")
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
    assert stages == {"states": 4, "draft": 1, "evaluation": 1, "release": 1}
    assert release.node.most_gpus == 2
    assert all("dagster/sensor_name" in run["tags"] for run in release.runs())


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
    assert [pod.labels["hs-assets/stage"] for pod in release.pods()[before:]] == ["states", "states", *STAGES[4:]]
    assert Counter(kind for kind, _ in states_requests(s3, since)) == {"computed": 2, "committed": 2}
    assert not any("dagster/sensor_name" in run["tags"] for run in release.runs()[runs_before:])


def test_a_draft_trains_as_a_job_of_two_pods_and_survives_the_deletion_of_one(release, s3):
    """The earlier stages, and the same draft on one rank, are made beforehand without Dagster."""
    draft = {"epochs": 60, "batch_tokens": 100, "learning_rate": 1e-4, "optimizer": "adamw"}
    release.set_recipe("pair", {"enabled": False}, draft, gpus={"draft": 2}, gpus_per_node=1)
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
    assert len(services) == 4 and not any(pod.ended for pod in services)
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
