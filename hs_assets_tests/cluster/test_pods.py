"""Steps that cannot start, die or outlive their run, on a real control plane whose one node runs nothing."""

import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import dagster as dg
import pytest
from dagster._core.definitions.reconstruct import ReconstructableRepository
from kubernetes import client

from benchmarks.servers.processes import LOOPBACK
from hs_assets.defs import keys, queries
from hs_assets.defs.k8s import pods
from hs_assets_tests.cluster.control_plane import control_plane
from hs_assets_tests.support.tiny import sums

NAMESPACE = "default"


@pytest.fixture(scope="module")
def instance(folder):
    with control_plane(folder / "idle") as kubeconfig:
        config = {"service_account_name": "default", "instance_config_map": "none", "dagster_home": "/none"}
        config |= {"job_image": "none", "load_incluster_config": False, "kubeconfig_file": str(kubeconfig)}
        launcher = {"module": "dagster_k8s", "class": "K8sRunLauncher", "config": config}
        with dg.instance_for_test({"run_launcher": launcher, "telemetry": {"enabled": False}}) as instance:
            assert instance.run_launcher.job_namespace == NAMESPACE  # this loads the kubeconfig
            api, size = client.CoreV1Api(), {"cpu": "8", "memory": "8Gi", "pods": "10", "nvidia.com/gpu": "2"}
            api.create_node({"metadata": {"name": "idle"}, "status": {"capacity": size, "allocatable": size}})
            eventually(lambda: api.list_namespaced_service_account(NAMESPACE).items)
            yield instance


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return found


def pods_with(label):
    return client.CoreV1Api().list_namespaced_pod(NAMESPACE, label_selector=label).items


def start_job(name, run_id="none", **spec):
    """Its pod stays pending."""
    container = {"name": "step", "image": "none", "resources": {"limits": {"nvidia.com/gpu": "9"}}}
    pod = {
        "metadata": {"labels": {pods.RUN_LABEL: run_id}},
        "spec": {"restartPolicy": "Never", "containers": [container]},
    }
    job = {"metadata": {"name": name}, "spec": {"backoffLimit": 0, "template": pod, **spec}}
    client.BatchV1Api().create_namespaced_job(NAMESPACE, job)
    if not spec.get("suspend"):
        return eventually(lambda: pods_with(f"job-name={name}"))[0].metadata.name


def problem(name):
    found = pods.job_problem(name, NAMESPACE, pending_seconds=3600)
    return found and found.text


def test_a_step_that_cannot_be_scheduled_fails_with_the_reason_and_leaves_no_pod(instance, project, monkeypatch):
    project.data(sums(0, 8))
    project.recipe(cluster={"gpus": 8, "pending_seconds": 5})
    pipeline = project.pipeline()
    instance.add_dynamic_partitions(keys.chunk_partitions(*pipeline.sources), ["000000"])
    monkeypatch.setenv("HS_ASSETS_RECIPES", str(project.folder))
    name = keys.job_name(keys.asset_key("states", pipeline.recipe, *pipeline.sources))
    job = ReconstructableRepository.for_module("hs_assets.definitions", "defs").get_reconstructable_job(name)
    with dg.execute_job(job, instance, tags={queries.PARTITION: "000000"}) as result:
        assert not result.success
        why = queries.why_it_failed(instance, result.dagster_run)
    assert "cluster.pending_seconds (5)" in why and "Insufficient nvidia.com/gpu" in why
    eventually(lambda: not pods_with("hs-assets/stage=states"))


def test_a_dead_job_says_how_it_died(instance):
    start_job("late", activeDeadlineSeconds=8)
    pod = start_job("killed")
    assert problem("killed") is None
    state = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}  # as a kubelet reports it
    container = {"name": "step", "image": "none", "imageID": "", "ready": False, "restartCount": 0, "state": state}
    status = {"status": {"phase": "Failed", "containerStatuses": [container]}}
    client.CoreV1Api().patch_namespaced_pod_status(pod, NAMESPACE, status)
    assert "exit code 137 (OOMKilled). Raise cluster.memory." in eventually(lambda: problem("killed"))
    assert "cluster.max_hours" in eventually(lambda: problem("late"))
    assert problem("never-made") == "was deleted."


def test_time_in_a_queue_does_not_count_as_pending_and_a_preempted_job_has_lost_its_pods(instance):
    """Kueue holds a Job back, admits it and preempts it through `suspend`."""

    def suspend(value):
        client.BatchV1Api().patch_namespaced_job("queued", NAMESPACE, {"spec": {"suspend": value}})

    start_job("queued", suspend=True, activeDeadlineSeconds=600)
    start_job("forgotten", suspend=True, activeDeadlineSeconds=4)
    assert "not admitted within cluster.max_hours" in eventually(lambda: problem("forgotten"))
    assert pods.job_problem("queued", NAMESPACE, pending_seconds=3) is None
    suspend(False)
    assert pods.job_problem("queued", NAMESPACE, pending_seconds=3) is None
    eventually(lambda: pods_with("job-name=queued"))
    suspend(True)
    assert pods.job_problem("queued", NAMESPACE, pending_seconds=3, has_started=True).lost_a_pod
    suspend(False)
    assert "did not start" in eventually(lambda: pods.job_problem("queued", NAMESPACE, pending_seconds=1)).text


def test_only_the_pods_of_runs_that_are_over_are_reaped(instance):
    for status in ("FAILURE", "CANCELED", "STARTED"):
        run = instance.add_run(dg.DagsterRun("job", status=dg.DagsterRunStatus[status]))
        start_job(status.lower(), run.run_id)
    start_job("foreign", "of-another-dagster")
    assert pods.reap(instance) == ["canceled", "failure"]
    eventually(lambda: not pods_with("job-name in (canceled, failure)"))
    assert len(pods_with("job-name in (started, foreign)")) == 2


def test_a_pod_that_is_deleted_before_it_starts_fails_its_step(instance):
    client.CoreV1Api().delete_namespaced_pod(start_job("unborn"), NAMESPACE)
    assert eventually(lambda: problem("unborn")).startswith("failed")


def test_a_job_with_one_pod_running_and_one_that_cannot_start_is_given_up(instance):
    pod = start_job("half", completionMode="Indexed", completions=2, parallelism=2)
    eventually(lambda: len(pods_with("job-name=half")) == 2)
    client.CoreV1Api().patch_namespaced_pod_status(pod, NAMESPACE, {"status": {"phase": "Running"}})
    assert problem("half") is None
    assert "did not start within cluster.pending_seconds" in pods.job_problem("half", NAMESPACE, pending_seconds=0).text


def test_the_last_line_of_a_dead_pods_log_is_in_the_error(instance, folder):
    """The API server fetches a log from the pod's node. Here that is a server of one page, on loopback."""

    class Log(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write("Loading\nFatal: schön kaputt\n".encode())

    api, tls = client.CoreV1Api(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "idle/certificate.pem", folder / "idle/key.pem")
    with HTTPServer((LOOPBACK, 0), Log) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address, port = {"type": "InternalIP", "address": LOOPBACK}, {"kubeletEndpoint": {"Port": server.server_port}}
        api.patch_node_status("idle", {"status": {"addresses": [address], "daemonEndpoints": port}})
        pod = start_job("talker")
        binding = {"metadata": {"name": pod}, "target": {"kind": "Node", "name": "idle"}}
        api.create_namespaced_pod_binding(pod, NAMESPACE, binding, _preload_content=False)
        api.patch_namespaced_pod_status(pod, NAMESPACE, {"status": {"phase": "Failed"}})
        try:
            assert eventually(lambda: problem("talker")).endswith("Loading\nFatal: schön kaputt\n")
        finally:
            server.shutdown()
