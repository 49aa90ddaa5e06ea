"""Runs steps as pods, with a stricter health check than that of dagster-k8s, and deletes pods that outlive a run."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dagster as dg
from dagster._core.execution.retries import RetryMode
from dagster._core.executor.step_delegating import CheckStepHealthResult, StepDelegatingExecutor, StepHandlerContext
from dagster_k8s.container_context import K8sContainerContext
from dagster_k8s.executor import K8sStepHandler
from dagster_k8s.job import UserDefinedDagsterK8sConfig, construct_dagster_k8s_job
from kubernetes import client

from hs_assets.defs.k8s.config import DEFAULT_MAX_HOURS, PENDING_SECONDS
from hs_assets.defs.k8s.gpu_need import config_without_gpus
from hs_assets.utils.secrets import redact

HEALTH_SECONDS = 10  # between two health checks of a step
EXIT_SECONDS = 60  # how long a pod may take to exit by itself after its run has ended
REQUEST_SECONDS = 20  # the timeout of a request to the API server
RUN_LABEL = "dagster/run-id"


@dataclass(frozen=True)
class JobProblem:
    """Why a Job will never finish its work."""

    text: str  # it continues a sentence that begins with the Job's name
    lost_a_pod: bool = False  # a pod failed or was deleted, so another Job may succeed


def pod_executor(instance: dg.DagsterInstance) -> dg.Executor:
    """Return an executor that runs each step as a Job.

    It replaces `k8s_job_executor`, which waits for ever for a pod that cannot start, and does not say why one died.
    """
    launcher: Any = instance.run_launcher
    handler = _StepHandler(None, K8sContainerContext(), launcher.load_incluster_config, launcher.kubeconfig_file)
    return StepDelegatingExecutor(
        handler, RetryMode.DISABLED, check_step_health_interval_seconds=HEALTH_SECONDS, should_verify_step=True
    )


def build_job(name: str, config: dict[str, Any], run: dg.DagsterRun, launcher: Any, **options: Any) -> Any:
    """Return a Job whose pods are like a run's, with a `pod_config` added. `options` go to dagster-k8s."""
    merged = _container_context(config, run, launcher)
    job_config = merged.get_k8s_job_config(launcher.job_image, launcher)
    return construct_dagster_k8s_job(job_config, None, name, merged.run_k8s_config, **options)


def _container_context(config: dict[str, Any], run: dg.DagsterRun, launcher: Any) -> K8sContainerContext:
    of_run = K8sContainerContext.create_for_run(run, launcher, include_run_tags=False)
    return of_run.merge(K8sContainerContext(run_k8s_config=UserDefinedDagsterK8sConfig.from_dict(config)))


class _StepHandler(K8sStepHandler):
    _replacement: dict[str, Any] | None = None  # for the op's pod settings, while a step is being launched

    def launch_step(self, step_handler_context: StepHandlerContext) -> Iterator[dg.DagsterEvent]:
        """Create the step's Job, without GPUs if the step will not use them."""
        context = step_handler_context
        key = self._get_step_key(context)
        self._replacement = config_without_gpus(key, context.step_tags[key], context.dagster_run, context.instance)
        try:
            yield from super().launch_step(context)
        finally:
            self._replacement = None

    def _get_container_context(self, step_handler_context: StepHandlerContext) -> K8sContainerContext:
        context = step_handler_context
        if self._replacement:
            return _container_context(self._replacement, context.dagster_run, context.instance.run_launcher)
        return super()._get_container_context(context)

    def check_step_health(self, step_handler_context: StepHandlerContext) -> CheckStepHealthResult:
        context = step_handler_context
        name = self._get_k8s_step_job_name(context)
        namespace = str(self._get_container_context(context).namespace)
        pending_seconds = float(context.step_tags[self._get_step_key(context)][PENDING_SECONDS])
        if problem := job_problem(name, namespace, pending_seconds):
            return CheckStepHealthResult.unhealthy(redact(f"Job {name} {problem.text}"))  # it may quote the pod's log
        return CheckStepHealthResult.healthy()


def job_problem(name: str, namespace: str, pending_seconds: float, has_started: bool = False) -> JobProblem | None:
    """Return why a Job that has not reported its result never will, or None if it still may.

    A Job whose pods have not all started within `pending_seconds` of its admission is deleted.
    `has_started` says that all its pods were seen running, so a pod that is missing now was lost.
    """
    try:
        job: Any = client.BatchV1Api().read_namespaced_job(name, namespace, _request_timeout=REQUEST_SECONDS)
    except client.ApiException as error:
        if error.status == 404:
            return JobProblem("was deleted.")
        raise
    pods = pods_of_job(name, namespace)
    if failure := _failure(job, pods):
        return failure
    if job.status.completion_time:  # the step's last event may still be on its way
        is_overdue = time.time() - job.status.completion_time.timestamp() > EXIT_SECONDS
        return JobProblem("ended without finishing its step.") if is_overdue else None
    if has_started:
        return JobProblem("was preempted by its queue.", lost_a_pod=True) if job.spec.suspend else None
    if job.spec.suspend:
        return _queue_problem(job)
    waited = time.time() - _admission_time(job)
    pending = [pod for pod in pods if pod.status.phase == "Pending"]
    if waited > pending_seconds and len(pods) - len(pending) < (job.spec.parallelism or 1):
        reason = " ".join(dict.fromkeys(map(_why_pending, pending))) or _why_no_pod(name, namespace)
        delete_job(name, namespace)
        return JobProblem(f"did not start within cluster.pending_seconds ({pending_seconds:.0f}): {reason}")
    return None


def reap(instance: dg.DagsterInstance) -> list[str]:
    """Delete the Jobs that still have a pod although their run has ended, and return their names."""
    launcher: Any = instance.run_launcher  # this loads the cluster's credentials
    namespace = launcher.job_namespace
    pods = list_pods(namespace, label_selector=RUN_LABEL, field_selector="status.phase!=Succeeded,status.phase!=Failed")
    run_ids = sorted({pod.metadata.labels[RUN_LABEL] for pod in pods})
    if not run_ids:
        return []
    runs = {record.dagster_run.run_id: record for record in instance.get_run_records(dg.RunsFilter(run_ids=run_ids))}
    names = set()
    for pod in pods:
        run = runs.get(pod.metadata.labels[RUN_LABEL])  # an unknown run may belong to another Dagster in the namespace
        if run and _has_outlived(pod, run):
            names |= {owner.name for owner in pod.metadata.owner_references or () if owner.kind == "Job"}
    for name in names:
        delete_job(name, namespace)
    return sorted(names)


def list_pods(namespace: str, **selectors: Any) -> list[Any]:
    return client.CoreV1Api().list_namespaced_pod(namespace, _request_timeout=REQUEST_SECONDS, **selectors).items


def pods_of_job(job: str, namespace: str) -> list[Any]:
    return list_pods(namespace, label_selector=f"job-name={job}")


def delete_job(job: str, namespace: str) -> None:
    """Delete a Job and its pods, if it exists."""
    try:
        client.BatchV1Api().delete_namespaced_job(
            job, namespace, propagation_policy="Background", _request_timeout=REQUEST_SECONDS
        )
    except client.ApiException as error:
        if error.status != 404:
            raise


def _queue_problem(job: Any) -> JobProblem | None:
    """Delete a suspended Job, and say why, once it has waited for as long as it may run. Its queue may not exist."""
    waited = time.time() - job.metadata.creation_timestamp.timestamp()
    if waited <= (job.spec.active_deadline_seconds or DEFAULT_MAX_HOURS * 3600):
        return None
    delete_job(job.metadata.name, job.metadata.namespace)
    return JobProblem("was not admitted within cluster.max_hours. Check its queue's name and quota.")


def _admission_time(job: Any) -> float:
    """Return when a Job that is not suspended was created or resumed. Just after it is resumed, that is now."""
    for condition in job.status.conditions or ():
        if condition.type == "Suspended":
            return time.time() if condition.status == "True" else condition.last_transition_time.timestamp()
    return job.metadata.creation_timestamp.timestamp()


def _has_outlived(pod: Any, run: dg.RunRecord) -> bool:
    """Return whether a live pod's run has ended, and the pod cannot be expected to exit by itself."""
    if not run.dagster_run.is_finished or pod.metadata.deletion_timestamp:
        return False
    is_run_pod = pod.metadata.labels.get("app.kubernetes.io/component") == "run_worker"
    if run.dagster_run.is_success or is_run_pod:
        return time.time() - (run.end_time or 0) > EXIT_SECONDS
    return True


def _failure(job: Any, pods: list[Any]) -> JobProblem | None:
    """Return how the Job failed, if it has."""
    conditions = [condition for condition in job.status.conditions or () if condition.status == "True"]
    failed = next((condition for condition in conditions if condition.type in ("FailureTarget", "Failed")), None)
    if failed and failed.reason == "DeadlineExceeded":
        return JobProblem("ran longer than cluster.max_hours allows.")
    if failed or job.status.failed:
        dead = [pod for pod in pods if pod.status.phase == "Failed"] or pods
        causes = " ".join(map(_cause_of_death, dead[:2])) or "its pod was deleted."
        return JobProblem(f"failed: {causes}", lost_a_pod=True)
    return None


def _why_pending(pod: Any) -> str:
    """Return why a pod has not started, such as too few GPUs or an image that cannot be pulled."""
    waits = [status.state.waiting for status in pod.status.container_statuses or () if status.state.waiting]
    unmet = [condition for condition in pod.status.conditions or () if condition.status == "False"]
    return " ".join(f"{cause.reason}: {cause.message or ''}" for cause in waits or unmet) or "its pod is pending."


def _why_no_pod(job: str, namespace: str) -> str:
    """Return why a Job has no pod, such as an exceeded quota."""
    events: Any = client.CoreV1Api().list_namespaced_event(
        namespace, field_selector=f"involvedObject.name={job}", _request_timeout=REQUEST_SECONDS
    )
    return events.items[-1].message if events.items else "it has no pod."


def _cause_of_death(pod: Any) -> str:
    """Return a failed pod's exit code and reason, with the end of its log."""
    ends = [status.state.terminated for status in pod.status.container_statuses or () if status.state.terminated]
    parts = [f"exit code {end.exit_code}{f' ({end.reason})' if end.reason else ''}." for end in ends]
    if any(end.reason == "OOMKilled" for end in ends):
        parts.append("Raise cluster.memory.")
    parts.append(pod.status.message or "")
    with suppress(Exception):  # its node may be gone
        log = client.CoreV1Api().read_namespaced_pod_log(
            pod.metadata.name,
            pod.metadata.namespace,
            tail_lines=20,
            _preload_content=False,
            _request_timeout=REQUEST_SECONDS,
        )
        parts.append(f"\nIts log ends:\n{log.data[-4000:].decode(errors='replace')}")
    return " ".join(filter(None, parts)) or "its pod was stopped."
