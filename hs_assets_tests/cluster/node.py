"""A stand-in for a node with GPUs. It runs the pods that the scheduler gives it as local processes.

Each pod has its own environment and its service account's token, so RBAC is enforced. There is no image, no
isolation and no network: all pods share the folder that the chart mounts under, and a Service's name becomes
the loopback address.
"""

import base64
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import grpc
import requests
from grpc_health.v1 import health_pb2, health_pb2_grpc
from kubernetes import client, config

from benchmarks.servers.processes import LOOPBACK, kill, spawn
from hs_assets_tests.cluster.control_plane import with_token

NAME, GPU, RDMA = "stand-in", "nvidia.com/gpu", "rdma/ib"
NOBODY = 65534

# What PostgreSQL's image does before it runs its arguments.
POSTGRES_ENTRYPOINT = """
if [ ! -d "$PGDATA" ]; then
    initdb --no-sync --auth=scram-sha-256 --username="$POSTGRES_USER" --pwfile=<(echo "$POSTGRES_PASSWORD")
    echo "CREATE DATABASE $POSTGRES_DB" | postgres --single postgres
fi
exec "$@" --unix_socket_directories= --fsync=off --shared_memory_type=mmap --dynamic_shared_memory_type=mmap
"""


@dataclass
class Pod:
    spec: client.V1Pod
    log: Path
    waiting: list  # containers, the init containers first
    process: subprocess.Popen | None = None
    container: client.V1Container | None = None
    environment: dict = field(default_factory=dict)
    probing: object = None
    ready: bool = False
    restarts: int = 0
    deadline: float | None = None  # of its grace, once it is being deleted
    ended: bool = False

    @property
    def name(self):
        return self.spec.metadata.name

    @property
    def labels(self):
        return self.spec.metadata.labels

    @property
    def gpus(self):
        return int((self.spec.spec.containers[0].resources.limits or {}).get(GPU, 0))


class Node:
    def __init__(self, kubeconfig, folder, gpus):
        self.api = client.CoreV1Api(config.new_client_from_config(str(kubeconfig)))
        self.kubeconfig, self.logs, self.mounts = kubeconfig, folder / "pods", folder / "mounts"
        self.pods = {}  # all that ever came here, by uid, oldest first
        self.most_gpus = 0
        self.failure = None
        self._stop, self._probes = threading.Event(), ThreadPoolExecutor(4)
        self._thread = threading.Thread(target=self._serve)
        self._private = kubeconfig.parent
        for path in (self.logs, self.mounts, self.mounts / "tmp"):
            path.mkdir()
        size = {"cpu": "64", "memory": "256Gi", "pods": "110", GPU: str(gpus), RDMA: "8"}
        self.api.create_node({"metadata": {"name": NAME, "labels": {"pool": "gpu"}}})
        status = {"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]}
        self.api.patch_node_status(NAME, {"status": status})

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        for pod in reversed(self.pods.values()):
            if pod.process and not pod.ended:
                if _is_postgres(pod.container):  # its children have process groups of their own
                    pod.process.send_signal(signal.SIGQUIT)
                    with suppress(subprocess.TimeoutExpired):
                        pod.process.wait(30)
                kill(pod.process)
        self._probes.shutdown()

    def _serve(self):
        volumes_due = 0
        while not self._stop.wait(0.5):
            try:
                live = f"spec.nodeName={NAME},status.phase!=Succeeded,status.phase!=Failed"
                specs = {s.metadata.uid: s for s in self.api.list_pod_for_all_namespaces(field_selector=live).items}
                for uid, pod in self.pods.items():
                    if uid not in specs and not pod.ended:  # deleted with no grace
                        if pod.process:
                            kill(pod.process)
                        pod.ended = True
                for uid, spec in specs.items():
                    containers = [*(spec.spec.init_containers or ()), *spec.spec.containers]
                    pod = self.pods.setdefault(uid, Pod(spec, self.logs / f"{spec.metadata.name}.log", containers))
                    pod.spec = spec
                    self._tend(pod)
                self.most_gpus = max(self.most_gpus, sum(pod.gpus for pod in self.pods.values() if not pod.ended))
                if time.monotonic() > volumes_due:
                    volumes_due = time.monotonic() + 3
                    self._provision()
                    for pod in self.pods.values():
                        if pod.labels.get("app.kubernetes.io/component") == "code" and pod.ready and not pod.ended:
                            self._mount(pod)  # as a kubelet does, follow changes to the recipes' ConfigMap
            except client.ApiException as error:  # such as a pod that has just gone. The next round sees to it.
                print(f"node: {error.status} {error.body}", file=sys.stderr)
            except Exception:
                self.failure = traceback.format_exc()

    def _tend(self, pod):
        meta = pod.spec.metadata
        if meta.deletion_timestamp and pod.process and pod.deadline is None:
            pod.deadline = time.monotonic() + meta.deletion_grace_period_seconds
            pod.process.terminate()
        if pod.deadline and time.monotonic() > pod.deadline and not pod.ended:
            kill(pod.process)
        code = pod.process.poll() if pod.process else 0
        if code is None:
            if not pod.waiting and not pod.ready:
                self._probe(pod)
            return
        if pod.process and not pod.ended:
            kill(pod.process)  # what it left behind
        if meta.deletion_timestamp:
            pod.ended = True
            self.api.delete_namespaced_pod(pod.name, meta.namespace, grace_period_seconds=0)
        elif pod.waiting and code == 0:
            self._start(pod, pod.waiting[0])
            pod.waiting.pop(0)
            if not pod.waiting:
                self._report(pod, "Running", {"running": {"startedAt": _now()}})
        elif pod.spec.spec.restart_policy == "Always":
            pod.restarts, pod.ready = pod.restarts + 1, False
            self._start(pod, pod.container)
        else:
            pod.ended, pod.ready = True, False
            state = {"terminated": {"exitCode": code if code >= 0 else 128 - code, "finishedAt": _now()}}
            self._report(pod, "Failed" if code else "Succeeded", state | {"running": None})

    def _start(self, pod, container):
        pod.container, pod.environment, options = container, self._environment(pod, container), {}
        self._mount(pod)
        command = [self._resolved(pod, word) for word in [*(container.command or ()), *(container.args or ())]]
        if _is_postgres(container):
            command = ["bash", "-ec", POSTGRES_ENTRYPOINT, "entrypoint", *command]
            if os.geteuid() == 0:  # which PostgreSQL refuses
                os.chown(Path(pod.environment["PGDATA"]).parent, NOBODY, NOBODY)
                options = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        pod.process = spawn(command, pod.log, env=pod.environment, cwd=self.mounts, **options)

    def _environment(self, pod, container):
        namespace = pod.spec.metadata.namespace
        environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        for source in container.env_from or ():
            secret, settings = source.secret_ref, source.config_map_ref
            environment |= self.secret(secret.name, namespace) if secret else self._config_map(pod, settings.name)
        for variable in container.env or ():
            environment[variable.name] = (
                self._value(pod, variable.value_from) if variable.value_from else variable.value or ""
            )
        if pod.spec.spec.automount_service_account_token is not False:
            account, kubeconfig = pod.spec.spec.service_account_name, self._private / f"{pod.name}.kubeconfig"
            grant = self.api.create_namespaced_service_account_token(
                account, namespace, {"spec": {"audiences": [], "expirationSeconds": 86400}}
            )
            kubeconfig.write_text(with_token(self.kubeconfig, grant.status.token))
            environment["KUBECONFIG"] = str(kubeconfig)
        return environment | {"HOSTNAME": pod.name, "TMPDIR": str(self.mounts / "tmp")}

    def _value(self, pod, source):
        if key := source.secret_key_ref:
            return self.secret(key.name, pod.spec.metadata.namespace)[key.key]
        fields = {f"metadata.labels['{name}']": value for name, value in pod.labels.items()}
        return (fields | {"status.podIP": LOOPBACK})[source.field_ref.field_path]

    def secret(self, name, namespace):
        data = self.api.read_namespaced_secret(name, namespace).data
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _config_map(self, pod, name):
        data = self.api.read_namespaced_config_map(name, pod.spec.metadata.namespace).data or {}
        return {key: self._resolved(pod, value) for key, value in data.items()}

    def _resolved(self, pod, text):
        if ".svc" in text:
            namespace = pod.spec.metadata.namespace
            for service in self.api.list_namespaced_service(namespace).items:
                text = text.replace(f"{service.metadata.name}.{namespace}.svc", LOOPBACK)
            assert f".{namespace}.svc" not in text, f"{pod.name} names a Service that does not exist: {text}"
        return text

    def _mount(self, pod):
        volumes = {volume.name: volume for volume in pod.spec.spec.volumes}
        for mount in pod.container.volume_mounts:
            path, source = Path(mount.mount_path), volumes[mount.name].config_map
            if not path.is_relative_to(self.mounts):
                continue
            files = self._config_map(pod, source.name) if source else {}
            if mount.sub_path:
                path, files = path.parent, {path.name: files[mount.sub_path]}
            path.mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                if not (path / name).exists() or (path / name).read_text() != text:
                    (path / ".staged").write_text(text)
                    (path / ".staged").replace(path / name)

    def _provision(self):
        """The scheduler places no pod whose claims are unbound."""
        made = {volume.metadata.name for volume in self.api.list_persistent_volume().items}
        for claim in self.api.list_persistent_volume_claim_for_all_namespaces().items:
            if (meta := claim.metadata).uid not in made:
                spec = {
                    "capacity": claim.spec.resources.requests,
                    "accessModes": claim.spec.access_modes,
                    "claimRef": {"namespace": meta.namespace, "name": meta.name, "uid": meta.uid},
                    "hostPath": {"path": str(self.mounts)},
                }
                self.api.create_persistent_volume({"metadata": {"name": meta.uid}, "spec": spec})

    def _probe(self, pod):
        """A pod is ready once each of its probes has passed."""
        if pod.probing and pod.probing.done():
            passed, pod.probing = pod.probing.result(), None
            if passed:
                pod.ready = True
                self._report(pod, "Running", {"running": {"startedAt": _now()}})
        elif not pod.probing:
            probes = [pod.container.startup_probe, pod.container.readiness_probe, pod.container.liveness_probe]
            pod.probing = self._probes.submit(all, (_passes(probe, pod.environment) for probe in probes if probe))

    def _report(self, pod, phase, state):
        container = pod.container
        common = {"name": container.name, "image": container.image, "imageID": "", "restartCount": pod.restarts}
        status = {
            "phase": phase,
            "conditions": [{"type": "Ready", "status": str(pod.ready)}],
            "containerStatuses": [common | {"ready": pod.ready, "state": state}],
        }
        self.api.patch_namespaced_pod_status(pod.name, pod.spec.metadata.namespace, {"status": status})


def _passes(probe, environment):
    with suppress(OSError, grpc.RpcError, subprocess.TimeoutExpired):
        if probe.http_get:
            with requests.Session() as session:
                session.trust_env = False
                return session.get(f"http://{LOOPBACK}:{probe.http_get.port}{probe.http_get.path}", timeout=30).ok
        if probe.tcp_socket:
            socket.create_connection((LOOPBACK, probe.tcp_socket.port), timeout=30).close()
            return True
        if probe.grpc:
            with grpc.insecure_channel(f"{LOOPBACK}:{probe.grpc.port}", [("grpc.enable_http_proxy", 0)]) as channel:
                request = health_pb2.HealthCheckRequest(service=probe.grpc.service)
                answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
                return answer.status == answer.SERVING
        return subprocess.run(probe._exec.command, env=environment, capture_output=True, timeout=120).returncode == 0
    return False


def _is_postgres(container):
    return container.image.startswith("postgres:")


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
