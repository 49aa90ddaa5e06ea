"""A draft on several nodes. Its op starts an Indexed Job, and another from the last checkpoint if a pod is lost."""

import sys
import time
import uuid
from typing import Any

import dagster as dg
from dagster_k8s.container_context import K8sContainerContext
from dagster_k8s.job import UserDefinedDagsterK8sConfig, construct_dagster_k8s_job
from kubernetes import client

from hs_assets.defs.k8s.config import node_gpus, pod_config
from hs_assets.defs.k8s.node import ADDRESS, bulletins, read_bulletin
from hs_assets.defs.k8s.pods import REQUEST_SECONDS, RUN_LABEL, delete_job, job_problem, list_pods
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.registry.versions import DraftSpec, checkpoint_steps
from hs_assets.utils.errors import UserError
from hs_assets.utils.processes import STOP_SECONDS
from hs_assets.utils.progress import Progress

POLL_SECONDS = 3
ATTEMPTS = 3  # in a row that save no checkpoint


def train_on_nodes(context: dg.AssetExecutionContext, pipeline: Pipeline, inputs: DraftSpec) -> None:
    launcher: Any = context.instance.run_launcher  # which loads the credentials
    store, progress, idle = pipeline.store, context.resources.worker.progress, 0
    while True:
        name, saved = f"draft-{uuid.uuid4().hex[:16]}", checkpoint_steps(store, inputs.fingerprint)
        body = indexed_job(name, pipeline.recipe, context.partition_key, context.run, launcher)
        job = _Attempt(name, launcher.job_namespace, pipeline, progress)
        try:
            client.BatchV1Api().create_namespaced_job(launcher.job_namespace, body, _request_timeout=REQUEST_SECONDS)
            progress.say(f"Training on {pipeline.recipe.cluster.nodes} nodes, in Job {name}")
            problem = job.follow()
        except BaseException:
            delete_job(name, launcher.job_namespace)
            raise
        else:
            if problem:
                job.end()
        finally:
            store.delete(bulletins(name))
        if inputs.draft(store).committed():
            return
        idle = idle + 1 if checkpoint_steps(store, inputs.fingerprint) == saved else 0
        if job.error or idle == ATTEMPTS or not job.lost_a_pod:
            raise UserError(job.error or f"Job {name} {problem or 'ended without a draft.'}")
        progress.say(f"Job {name} {problem} Another will go on from the last checkpoint")


def indexed_job(name: str, recipe: Recipe, version: str, run: dg.DagsterRun, launcher: Any) -> Any:
    """Its pods are like the run's own, with what the recipe gives the draft."""
    nodes, config = recipe.cluster.nodes, pod_config(recipe, "draft", node_gpus(recipe))
    config["job_spec_config"] |= {"completion_mode": "Indexed", "completions": nodes, "parallelism": nodes}
    config["pod_spec_config"]["automount_service_account_token"] = False
    config["container_config"] |= {
        "command": [sys.executable, "-m", "hs_assets.defs.k8s.node"],
        "env": [{"name": ADDRESS, "value_from": {"field_ref": {"field_path": "status.podIP"}}}],
    }
    whole = K8sContainerContext.create_for_run(run, launcher, include_run_tags=False)
    whole = whole.merge(K8sContainerContext(run_k8s_config=UserDefinedDagsterK8sConfig.from_dict(config)))
    arguments = [str(recipe.file), version, name, str(nodes), str(recipe.cluster.ranks // nodes)]
    return construct_dagster_k8s_job(
        whole.get_k8s_job_config(launcher.job_image, launcher),
        [argument.replace("$", "$$") for argument in arguments],  # or Kubernetes would expand variables in them
        name,
        whole.run_k8s_config,
        component="trainer",
        labels={RUN_LABEL: run.run_id},
    )


class _Attempt:
    def __init__(self, name: str, namespace: str, pipeline: Pipeline, progress: Progress) -> None:
        self._name, self._namespace, self._store, self._progress = name, namespace, pipeline.store, progress
        self._cluster, self._heard = pipeline.recipe.cluster, set[tuple[int, int]]()
        self._done: int | None = None
        self.error: str | None = None
        self.lost_a_pod = False

    def follow(self) -> str | None:
        """Until the Job has succeeded, or never will. Returns why."""
        patience: float = self._cluster.pending_seconds
        while True:
            time.sleep(POLL_SECONDS)
            try:
                pods = list_pods(self._namespace, label_selector=f"job-name={self._name}")
                if sum(pod.status.phase != "Pending" for pod in pods) >= self._cluster.nodes:
                    patience = float("inf")  # a pod that is missing from now on was lost
                problem = job_problem(self._name, self._namespace, patience)
                self._listen()
            except Exception as error:  # the pods go on while the API server or the store is out of reach
                self._progress.say(f"Cannot look at Job {self._name}: {type(error).__name__}")
                continue
            if problem or sum(pod.status.phase == "Succeeded" for pod in pods) == self._cluster.nodes:
                self.lost_a_pod = bool(problem and problem.startswith("failed"))
                return problem

    def end(self) -> None:
        """Wait for the pods that are left to save a checkpoint, and to give their GPUs back."""
        delete_job(self._name, self._namespace)
        deadline = time.monotonic() + STOP_SECONDS
        while list_pods(self._namespace, label_selector=f"job-name={self._name}") and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        self._listen()

    def _listen(self) -> None:
        for index in range(self._cluster.nodes):
            bulletin = read_bulletin(self._store, self._name, index)
            self.error = self.error or bulletin.error
            for number, message in bulletin.said.items():
                if (index, number) not in self._heard:
                    self._heard.add((index, number))
                    self._progress.say(f"Node {index}: {message}")
            if bulletin.total and self._done is None:
                self._progress.start("draft", bulletin.total, "tokens", bulletin.done)
            if bulletin.total:
                self._progress.advance(bulletin.done - (self._done or bulletin.done), bulletin.note)
                self._done = bulletin.done
