"""scripts/test-cluster runs this folder, with the programs that it needs on PATH."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from benchmarks.servers.seaweed import seaweed
from hs_assets_tests.cluster.control_plane import control_plane
from hs_assets_tests.cluster.node import Node
from hs_assets_tests.cluster.release import Release


@pytest.fixture(scope="session")
def folder(request):
    """Not pytest's, which PostgreSQL's user could not enter. It is kept after a failure, for the logs."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # unwind, so that every server is stopped
        signal.signal(number, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="hs-cluster-"))
    folder.chmod(0o711)
    yield folder
    if not request.session.testsfailed:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def s3(folder):
    with seaweed(folder / "s3") as proxy:
        yield proxy


@pytest.fixture(scope="session")
def release(folder, s3):
    os.environ["KUBECACHEDIR"] = str(folder / "cache")
    with control_plane(folder / "control") as kubeconfig, Node(kubeconfig, folder, gpus=2) as node:
        release = Release(node, s3)
        release.install()
        yield release


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (folder := item.funcargs.get("folder")):
        logs = sorted(folder.glob("pods/*.log"), key=lambda log: log.stat().st_mtime)
        for log in logs[-10:]:
            report.sections.append((str(log), log.read_text(errors="replace")[-3000:]))
    return report
