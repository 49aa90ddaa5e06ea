"""Steps as pods: dagster-k8s's executor with a stricter health check, and the removal of pods that outlive a run."""

import time
from contextlib import suppress
from typing import Any

import dagster as dg
from dagster._core.execution.retries import RetryMode
from dagster._core.executor.step_delegating import CheckStepHealthResult, StepDelegatingExecutor, StepHandlerContext
from dagster_k8s.container_context import K8sContainerContext
from dagster_k8s.executor import K8sStepHandler
from kubernetes import client

from hs_assets.defs.k8s.config import PENDING_SECONDS
from hs_assets.utils.secrets import redact

HEALTH_SECONDS = 10
EXIT_SECONDS = 60  # that the pods of a run that succeeded get to end by themselves
REQUEST_SECONDS = 20
RUN_LABEL = "dagster/run-id"


def pod_executor(instance: dg.DagsterInstance) -> dg.Executor:
    """`k8s_job_executor` waits for ever for a pod that cannot start, and does not say why one died."""
    launcher: Any = instance.run_launcher
    handler = _Steps(None, K8sContainerContext(), launcher.load_incluster_config, launcher.kubeconfig_file)
    return StepDelegatingExecutor(
        handler, RetryMode.DISABLED, check_step_health_interval_seconds=HEALTH_SECONDS, should_verify_step=True
    )


class _Steps(K8sStepHandler):
    def check_step_health(self, step_handler_context: StepHandlerContext) -> CheckStepHealthResult:
        context = step_handler_context
        name, namespace = self._get_k8s_step_job_name(context), self._get_container_context(context).namespace
        patience = float(context.step_tags[self._get_step_key(context)][PENDING_SECONDS])
        if problem := job_problem(name, str(namespace), patience):
            return CheckStepHealthResult.unhealthy(redact(f"Job {name} {problem}"))  # it may quote the pod's log
        return CheckStepHealthResult.healthy()


def job_problem(name: str, namespace: str, patience: float) -> str | None:
    """Why a step that has not reported its end never will. A Job that is given up on is deleted."""
    try:
        job: Any = client.BatchV1Api().read_namespaced_job(name, namespace, _request_timeout=REQUEST_SECONDS)
    except client.ApiException as error:
        if error.status == 404:
            return "was deleted."
        raise
    pods = list_pods(namespace, label_selector=f"job-name={name}")
    conditions = [condition for condition in job.status.conditions or () if condition.status == "True"]
    failed = next((condition for condition in conditions if condition.type in ("FailureTarget", "Failed")), None)
    if failed and failed.reason == "DeadlineExceeded":
        return "ran longer than cluster.max_hours allows."
    if failed or job.status.failed:
        dead = [pod for pod in pods if pod.status.phase == "Failed"] or pods
        return f"failed: {' '.join(map(_last_words, dead[:2])) or 'its pod was deleted.'}"
    if ended := job.status.completion_time:  # the step's last event may still be on its way
        return "ended without finishing its step." if time.time() - ended.timestamp() > EXIT_SECONDS else None
    waited = time.time() - job.metadata.creation_timestamp.timestamp()
    pending = [pod for pod in pods if pod.status.phase == "Pending"]
    if waited > patience and len(pods) - len(pending) < (job.spec.parallelism or 1):
        why = " ".join(dict.fromkeys(map(_obstacle, pending))) or _events(name, namespace)
        delete_job(name, namespace)
        return f"did not start within cluster.pending_seconds ({patience:.0f}): {why}"
    return None


def reap(instance: dg.DagsterInstance) -> list[str]:
    """Delete the Jobs that still have a pod though their run is over, and return their names."""
    launcher: Any = instance.run_launcher  # which has loaded the credentials
    namespace = launcher.job_namespace
    pods = list_pods(namespace, label_selector=RUN_LABEL, field_selector="status.phase!=Succeeded,status.phase!=Failed")
    if not (ids := sorted({pod.metadata.labels[RUN_LABEL] for pod in pods})):
        return []
    # A run that is not known here may belong to another Dagster in the namespace.
    runs = {record.dagster_run.run_id: record for record in instance.get_run_records(dg.RunsFilter(run_ids=ids))}
    names = set()
    for pod in pods:
        labels = pod.metadata.labels
        record = runs.get(labels[RUN_LABEL])
        if record and record.dagster_run.is_finished and not pod.metadata.deletion_timestamp:
            ending = record.dagster_run.is_success or labels.get("app.kubernetes.io/component") == "run_worker"
            if not ending or time.time() - (record.end_time or 0) > EXIT_SECONDS:
                names |= {owner.name for owner in pod.metadata.owner_references or () if owner.kind == "Job"}
    for name in names:
        delete_job(name, namespace)
    return sorted(names)


def list_pods(namespace: str, **selectors: Any) -> list[Any]:
    return client.CoreV1Api().list_namespaced_pod(namespace, _request_timeout=REQUEST_SECONDS, **selectors).items


def delete_job(job: str, namespace: str) -> None:
    try:
        client.BatchV1Api().delete_namespaced_job(
            job, namespace, propagation_policy="Background", _request_timeout=REQUEST_SECONDS
        )
    except client.ApiException as error:
        if error.status != 404:
            raise


def _obstacle(pod: Any) -> str:
    """Such as too few GPUs, or an image that cannot be pulled."""
    waits = [status.state.waiting for status in pod.status.container_statuses or () if status.state.waiting]
    unmet = [condition for condition in pod.status.conditions or () if condition.status == "False"]
    return " ".join(f"{cause.reason}: {cause.message or ''}" for cause in waits or unmet) or "its pod is pending."


def _events(job: str, namespace: str) -> str:
    """Why a Job has no pod, such as a quota."""
    events: Any = client.CoreV1Api().list_namespaced_event(
        namespace, field_selector=f"involvedObject.name={job}", _request_timeout=REQUEST_SECONDS
    )
    return events.items[-1].message if events.items else "it has no pod."


def _last_words(pod: Any) -> str:
    ends = [status.state.terminated for status in pod.status.container_statuses or () if status.state.terminated]
    words = [f"exit code {end.exit_code}{f' ({end.reason})' if end.reason else ''}." for end in ends]
    if any(end.reason == "OOMKilled" for end in ends):
        words.append("Raise cluster.memory.")
    words.append(pod.status.message or "")
    with suppress(Exception):  # its node may be gone
        log = client.CoreV1Api().read_namespaced_pod_log(
            pod.metadata.name,
            pod.metadata.namespace,
            tail_lines=20,
            _preload_content=False,
            _request_timeout=REQUEST_SECONDS,
        )
        words.append(f"\nIts log ends:\n{log.data[-4000:].decode(errors='replace')}")
    return " ".join(filter(None, words)) or "its pod was stopped."
