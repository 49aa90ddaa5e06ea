"""Trains a draft on several nodes, as an Indexed Job. If a pod is lost, a new Job resumes from the last checkpoint."""

import sys
import time
import uuid
from typing import Any

import dagster as dg
from kubernetes import client

from hs_assets.defs.k8s.config import pod_config
from hs_assets.defs.k8s.node import ADDRESS_VARIABLE, NodeStatus, read_node_status
from hs_assets.defs.k8s.pods import (
    REQUEST_SECONDS,
    RUN_LABEL,
    JobProblem,
    build_job,
    delete_job,
    job_problem,
    pods_of_job,
)
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.registry.versions import DraftSpec, checkpoint_steps
from hs_assets.store import paths
from hs_assets.utils.errors import UserError
from hs_assets.utils.processes import STOP_SECONDS
from hs_assets.utils.progress import Progress

POLL_SECONDS = 3
MAX_ATTEMPTS = 3  # in a row that save no checkpoint


def train_on_nodes(context: dg.AssetExecutionContext, pipeline: Pipeline, spec: DraftSpec) -> None:
    """Start Jobs until the draft is in the store. Raises a UserError if another Job would not help."""
    launcher: Any = context.instance.run_launcher  # this loads the cluster's credentials
    store = pipeline.store
    progress = context.resources.worker.progress
    attempts_without_checkpoint = 0
    while True:
        name = f"draft-{uuid.uuid4().hex[:16]}"
        checkpoints_before = checkpoint_steps(store, spec.fingerprint)
        attempt = _JobAttempt(name, launcher.job_namespace, pipeline, progress)
        problem = attempt.run(indexed_job(name, pipeline.recipe, context.partition_key, context.run, launcher))
        if spec.draft(store).committed():
            return
        if checkpoint_steps(store, spec.fingerprint) == checkpoints_before:
            attempts_without_checkpoint += 1
        else:
            attempts_without_checkpoint = 0
        if attempt.error:
            raise UserError(attempt.error)
        if not problem:
            raise UserError(f"Job {name} ended without a draft.")
        if not problem.lost_a_pod or attempts_without_checkpoint == MAX_ATTEMPTS:
            raise UserError(f"Job {name} {problem.text}")
        progress.say(f"Job {name} {problem.text} A new Job will resume from the last checkpoint")


def indexed_job(name: str, recipe: Recipe, version: str, run: dg.DagsterRun, launcher: Any) -> Any:
    """Return the Job to create. Its pods are like the run's pod, with the resources that the recipe gives the draft."""
    nodes = recipe.cluster.nodes
    config = pod_config(recipe, "draft")
    config["job_spec_config"] |= {"completion_mode": "Indexed", "completions": nodes, "parallelism": nodes}
    config["pod_spec_config"]["automount_service_account_token"] = False
    arguments = [str(recipe.file), version, name, str(nodes), str(recipe.cluster.ranks // nodes)]
    config["container_config"] |= {
        "command": [sys.executable, "-m", "hs_assets.defs.k8s.node"],
        "args": [argument.replace("$", "$$") for argument in arguments],  # or Kubernetes would expand variables in them
        "env": [{"name": ADDRESS_VARIABLE, "value_from": {"field_ref": {"field_path": "status.podIP"}}}],
    }
    return build_job(name, config, run, launcher, component="trainer", labels={RUN_LABEL: run.run_id})


class _JobAttempt:
    """Runs one Job, and relays its nodes' progress and messages."""

    def __init__(self, name: str, namespace: str, pipeline: Pipeline, progress: Progress) -> None:
        self.error: str | None = None  # from a node, if another attempt would fail in the same way
        self._name = name
        self._namespace = namespace
        self._store = pipeline.store
        self._cluster = pipeline.recipe.cluster
        self._progress = progress
        self._relayed: set[tuple[int, int]] = set()  # the node and the number of each message
        self._tokens_done: int | None = None

    def run(self, job: Any) -> JobProblem | None:
        """Create the Job and wait for its end. Returns None if it succeeded."""
        try:
            client.BatchV1Api().create_namespaced_job(self._namespace, job, _request_timeout=REQUEST_SECONDS)
            self._progress.say(f"Training on {self._cluster.nodes} nodes, in Job {self._name}")
            problem = self._wait()
        except BaseException:
            delete_job(self._name, self._namespace)
            raise
        else:
            if problem:
                self._stop_remaining_pods()
            return problem
        finally:
            self._store.delete(paths.rendezvous.folder(self._name))

    def _wait(self) -> JobProblem | None:
        has_started = False
        while True:
            time.sleep(POLL_SECONDS)
            try:
                pods = pods_of_job(self._name, self._namespace)
                has_started |= sum(pod.status.phase != "Pending" for pod in pods) >= self._cluster.nodes
                problem = job_problem(self._name, self._namespace, self._cluster.pending_seconds, has_started)
                self._relay_statuses()
            except Exception as error:  # the pods keep training while the API server or the store is unreachable
                self._progress.say(f"Cannot read the status of Job {self._name}: {type(error).__name__}")
                continue
            if problem or sum(pod.status.phase == "Succeeded" for pod in pods) == self._cluster.nodes:
                return problem

    def _stop_remaining_pods(self) -> None:
        """Delete the Job, and wait for its pods to save a checkpoint and free their GPUs."""
        delete_job(self._name, self._namespace)
        deadline = time.monotonic() + STOP_SECONDS
        while pods_of_job(self._name, self._namespace) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        self._relay_statuses()

    def _relay_statuses(self) -> None:
        for index in range(self._cluster.nodes):
            status = read_node_status(self._store, self._name, index)
            self.error = self.error or status.error
            for number, message in status.said.items():
                if (index, number) not in self._relayed:
                    self._relayed.add((index, number))
                    self._progress.say(f"Node {index}: {message}")
            if status.total:
                self._relay_progress(status)

    def _relay_progress(self, status: NodeStatus) -> None:
        if self._tokens_done is None:
            self._progress.start("draft", status.total, "tokens", status.done)
            self._tokens_done = status.done
        self._progress.advance(status.done - self._tokens_done, status.note)
        self._tokens_done = status.done
