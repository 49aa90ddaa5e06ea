"""The chart, installed, and what its operator can see and do."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import requests
from kubernetes import client

from benchmarks.servers.processes import LOOPBACK, PATIENCE, free_port, wait_for
from benchmarks.servers.seaweed import BUCKET
from hs_assets.defs import keys
from hs_assets.pipeline.pipeline import sources_of
from hs_assets.recipe import load_recipe
from hs_assets.stages.table import VERSIONED_NAMES
from hs_assets_tests.support import tiny
from hs_assets_tests.support.project import COMMAND

NAME, NAMESPACE, STORE = "hs", "drafts", f"{BUCKET}/cluster"
CHART = tiny.ROOT / "helm"
CHUNK_ROWS = 4
FINISHED = ("SUCCESS", "FAILURE", "CANCELED")
SERVICES = ("webserver", "daemon", "code", "reports", "postgresql")


def far_off_hour():
    return (datetime.now(UTC).hour + 12) % 24


class Release:
    def __init__(self, node, s3):
        self.node, self.s3, self.api = node, s3, node.api
        self.batch = client.BatchV1Api(node.api.api_client)
        self.data = node.mounts / "data"
        self.session = requests.Session()
        self.session.trust_env = False
        self.values = {
            "image": {"repository": "hs-assets"},
            "recipes": {},
            "store": {"url": f"s3://{STORE}"},
            "data": {"existingClaim": "data"},
            "secrets": ["s3"],
            "env": {**s3.settings, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
            # The daemon looks every 5 s, and at 5 would find a sensor not quite due every other time.
            "runs": {"maxOnGpus": 3, "tickSeconds": 4, "labels": {"team": "drafts"}, "priorityClassName": "low"},
            "podLabels": {"team": "platform"},
            "priorityClassName": "high",
            "gc": {"delete": True, "schedule": f"0 {far_off_hour()} * * *"},
            **{part: {"port": free_port()} for part in ("webserver", "codeServer", "reports", "postgresql")},
            # The rest is for the stand-in node.
            "mountPath": str(node.mounts),
            "listenAddress": LOOPBACK,
            "instance": {
                "run_launcher": {"config": {"load_incluster_config": False}},
                "run_queue": {"dequeue_interval_seconds": 1},  # some fifty runs follow one another
            },
        }

    def install(self):
        """In a namespace that admits only pods that are not root and have no privileges."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.api.create_namespace({"metadata": {"name": NAMESPACE, "labels": labels}})
        self.api.create_namespaced_secret(NAMESPACE, {"metadata": {"name": "s3"}, "stringData": self.s3.credentials})
        claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        self.api.create_namespaced_persistent_volume_claim(NAMESPACE, {"metadata": {"name": "data"}, "spec": claim})
        tiny.save_target(self.data / "tiny")
        for name, value in {"low": 1, "high": 2}.items():
            priority = {"metadata": {"name": name}, "value": value, "preemptionPolicy": "Never"}
            client.SchedulingV1Api(self.api.api_client).create_priority_class(priority)
        self.upgrade(checks=True)
        self.wait("the release to be ready", lambda: sum(pod.ready for pod in self.services()) == len(SERVICES))

    def upgrade(self, checks=False):
        file = self.node.kubeconfig.parent / "values.json"
        file.write_text(json.dumps(self.values))
        self.helm("upgrade", "--install", NAME, CHART, "--values", file, f"--no-hooks={not checks}")

    def helm(self, *arguments):
        return self._run("helm", "--kubeconfig", self.node.kubeconfig, "--namespace", NAMESPACE, *arguments)

    def set_recipe(self, name, automation=None, draft=None, checks=False, **cluster):
        """Its dataset is a drop folder of the same name."""
        (self.data / name).mkdir(exist_ok=True)
        far_off = f"0 {far_off_hour()} * * *"
        self.values["recipes"][name] = {
            "target": {"model": "../data/tiny", "dtype": "float32"},
            "datasets": {"chats": {"path": f"../data/{name}", "chunk_rows": CHUNK_ROWS}},
            "states": {"engine": "torch"},
            "draft": draft or {"epochs": 1, "batch_tokens": 256},
            "evaluation": {"serve": False, "max_tokens": 16},
            "release": {"min_length": 1, "tolerance": 1},  # a tiny random draft predicts next to nothing
            "cluster": cluster,
            "automation": {"cron": far_off, "settle_seconds": 1, "retry_seconds": 0, **(automation or {})},
        }
        self.upgrade(checks)

    def drop(self, name, first, chunks):
        rows = tiny.sums(first, first + chunks * CHUNK_ROWS)
        (self.data / name / f"{first}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def wait(self, what, condition):
        """Wait for the condition, and give up early on a failure that waiting cannot fix."""

        def checked():
            assert not self.node.failure, self.node.failure
            assert all(pod.restarts < 3 for pod in self.services()), "a pod keeps restarting"
            return condition()

        result = wait_for(what, checked, pause=1)
        print(f"{datetime.now():%T} saw {what}", file=sys.__stderr__)
        return result

    # Kubernetes

    def services(self):
        return self.pods_of(*SERVICES)

    def pods_of(self, *components):
        pods = list(self.node.pods.values())
        return [pod for pod in pods if pod.labels.get("app.kubernetes.io/component") in components]

    def job_of(self, pod):
        return self.batch.read_namespaced_job(pod.labels["job-name"], NAMESPACE)

    def log_of_first(self, component):
        """Wait for the component's first pod to succeed, and return its output."""
        pod, *_ = self.wait(f"the pod of {component}", lambda: [pod for pod in self.pods_of(component) if pod.ended])
        assert pod.process.returncode == 0, pod.log.read_text()
        return pod.log.read_text()

    def pods(self, stage=None):
        """Those that have reached the node, oldest first: of a stage, or else all that have a GPU."""
        pods = list(self.node.pods.values())
        return [pod for pod in pods if (pod.labels.get("hs-assets/stage") == stage if stage else pod.gpus)]

    def run_pod_of(self, step):
        wanted = {"dagster/run-id": step.labels["dagster/run-id"], "app.kubernetes.io/component": "run_worker"}
        return next(pod for pod in list(self.node.pods.values()) if wanted.items() <= pod.labels.items())

    def unfinished_pods(self):
        live = "status.phase!=Succeeded,status.phase!=Failed"
        return self.api.list_namespaced_pod(NAMESPACE, label_selector="dagster/run-id", field_selector=live).items

    def unschedulable(self):
        conditions = (condition for pod in self.unfinished_pods() for condition in pod.status.conditions or ())
        return [condition.message for condition in conditions if condition.reason == "Unschedulable"]

    def wait_until_idle(self):
        self.wait(
            "every run and pod to end",
            lambda: all(run["status"] in FINISHED for run in self.runs()) and not self.unfinished_pods(),
        )

    # Dagster, through the calls that its UI makes

    def ask(self, query, **variables):
        url = f"http://{LOOPBACK}:{self.values['webserver']['port']}/graphql"
        reply = self.session.post(url, json={"query": query, "variables": variables}, timeout=PATIENCE).json()
        assert "errors" not in reply, reply
        return next(iter(reply["data"].values()))

    def runs(self):
        """Oldest first."""
        runs = self.ask("{runsOrError {... on Runs {results {id jobName status tags {key value}}}}}")["results"]
        return [run | {"tags": {tag["key"]: tag["value"] for tag in run["tags"]}} for run in reversed(runs)]

    def messages(self, run):
        query = """query($id: ID!) {logsForRun(runId: $id) {... on EventConnection {events {
            ... on MessageEvent {message} ... on ErrorEvent {error {message causes {message}}}}}}}"""
        return json.dumps(self.ask(query, id=run)["events"], indent=1)

    def sensor(self, name):
        query = """query($s: SensorSelector!) {sensorOrError(sensorSelector: $s) {... on Sensor {
            sensorState {id ticks(limit: 1) {tickId status}}}}}"""
        selector = {"repositoryLocationName": "hs-assets", "repositoryName": "__repository__", "sensorName": name}
        return self.ask(query, s=selector)["sensorState"]

    def stop_reconciling(self):
        """A tick that the daemon has decided on still runs. The other sensor's ticks show that it has moved on."""
        self.ask("mutation($id: String!) {stopSensor(id: $id) {__typename}}", id=self.sensor("reconcile")["id"])
        seen = set()

        def stopped():
            seen.update(tick["tickId"] for tick in self.sensor("reap")["ticks"])
            return len(seen) >= 3 and all(tick["status"] != "STARTED" for tick in self.sensor("reconcile")["ticks"])

        self.wait("the sensor's last tick to end", stopped)

    def asset(self, name, stage):
        recipe = load_recipe(self.node.mounts / f"recipes/{name}.yaml")
        source = None if stage in (keys.VERSION, *VERSIONED_NAMES) else sources_of(recipe)[0]
        return {"path": list(keys.asset_key(stage, recipe, source).path)}

    def reload_until_it_has(self, name):
        """Wait for a new recipe's file, reload the code location as the UI's button does, and wait for its assets."""
        self.wait("the recipe", (self.node.mounts / f"recipes/{name}.yaml").exists)
        self.ask('mutation {reloadRepositoryLocation(repositoryLocationName: "hs-assets") {__typename}}')
        known = "query($key: AssetKeyInput!) {assetNodeOrError(assetKey: $key) {__typename}}"
        self.wait("its assets", lambda: self.ask(known, key=self.asset(name, "draft"))["__typename"] == "AssetNode")

    def materialize(self, name, stage, version):
        """As the UI's button does. Returns the run's id."""
        where = {"repositoryLocationName": "hs-assets", "repositoryName": "__repository__"}
        asset, recipe = self.asset(name, stage), load_recipe(self.node.mounts / f"recipes/{name}.yaml")
        add = """mutation($r: RepositorySelector!, $n: String!, $k: String!) {
            addDynamicPartition(repositorySelector: $r, partitionsDefName: $n, partitionKey: $k) {__typename}}"""
        self.ask(add, r=where, n=keys.version_partitions(recipe), k=version)
        launch = """mutation($p: ExecutionParams!) {launchRun(executionParams: $p) {
            __typename ... on LaunchRunSuccess {run {id}} ... on PythonError {message}}}"""
        selector = where | {"jobName": keys.job_name(keys.asset_key(stage, recipe)), "assetSelection": [asset]}
        tags = [{"key": "dagster/partition", "value": version}]
        launched = self.ask(launch, p={"selector": selector, "executionMetadata": {"tags": tags}})
        assert "run" in launched, launched
        return launched["run"]["id"]

    def materialized(self, name, stage):
        """Return the partitions of a stage that the UI shows as materialized."""
        if not (self.node.mounts / f"recipes/{name}.yaml").exists():
            return []
        query = """query($key: AssetKeyInput!) {assetNodeOrError(assetKey: $key) {... on AssetNode {
            assetPartitionStatuses {... on DefaultPartitionStatuses {materializedPartitions}}}}}"""
        node = self.ask(query, key=self.asset(name, stage))
        return sorted(node["assetPartitionStatuses"]["materializedPartitions"]) if node else []

    # The store

    def status(self, name):
        return json.loads(self.execute(*COMMAND, "status", self.node.mounts / f"recipes/{name}.yaml", "--json"))

    def execute(self, *command):
        """As `kubectl exec` into the code server does."""
        (code,) = self.pods_of("code")
        return self._run(*command, env=code.environment)

    def _run(self, *command, **options):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout
