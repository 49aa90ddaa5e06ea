"""A real Kubernetes control plane: etcd, the API server, the controller manager and the scheduler."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

from benchmarks.servers.processes import LOOPBACK, free_port, server

CONTROLLERS = "job,cronjob,deployment,replicaset,statefulset,garbagecollector,serviceaccount,persistentvolume-binder"


def with_token(kubeconfig, token):
    return json.dumps(json.loads(kubeconfig.read_text()) | {"users": [{"name": "test", "user": {"token": token}}]})


@contextmanager
def control_plane(folder):
    """Yields the administrator's kubeconfig."""
    folder.mkdir(mode=0o700)
    port, token, kubeconfig = free_port(), secrets.token_hex(), folder / "kubeconfig"
    etcd, peer = (f"http://{LOOPBACK}:{free_port()}" for _ in range(2))
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out certificate.pem -addext"
    subprocess.run([*certify.split(), f"subjectAltName=IP:{LOOPBACK}"], cwd=folder, check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{token},administrator,1,system:masters\n")
    cluster = {"server": f"https://{LOOPBACK}:{port}", "certificate-authority": str(folder / "certificate.pem")}
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    kubeconfig.write_text(json.dumps(document))

    def ready():
        ask = ["kubectl", "--kubeconfig", kubeconfig, "--cache-dir", folder / "cache", "get", "--raw", "/readyz"]
        return subprocess.run(ask, capture_output=True).returncode == 0

    client = f"--kubeconfig={kubeconfig} --bind-address={LOOPBACK} --secure-port=0 --leader-elect=false"
    with ExitStack() as servers:

        def start(command, **options):
            servers.enter_context(server(folder, *command.split(), **options))

        start(
            f"etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer} "
            f"--initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
        )
        start(
            f"kube-apiserver --etcd-servers={etcd} --bind-address={LOOPBACK} --advertise-address={LOOPBACK} "
            f"--secure-port={port} --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24 "
            "--tls-cert-file=certificate.pem --tls-private-key-file=key.pem --cert-dir=. "
            "--token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-issuer=test "
            "--service-account-key-file=key.pem --service-account-signing-key-file=key.pem "
            "--disable-admission-plugins=TaintNodesByCondition",
            ready=ready,
        )
        start(f"kube-controller-manager {client} --controllers={CONTROLLERS} --flex-volume-plugin-dir=plugins")
        start(f"kube-scheduler {client}")
        yield kubeconfig
