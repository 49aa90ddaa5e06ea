from concurrent.futures import ThreadPoolExecutor

import pytest

from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Store


@pytest.fixture(params=["disk", "object store"])
def artifact(request, tmp_path):
    return Artifact(Store(tmp_path if request.param == "disk" else f"memory://{tmp_path.name}"), "stage/chunk")


def race(artifact):
    """Six writers commit at once. Returns the manifest that each was given."""
    writers = [Writer(artifact) for _ in range(6)]
    for number, writer in enumerate(writers):
        writer.write("data", bytes([number]))
    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(lambda n: writers[n].commit(number=n), range(6)))
