"""A folder of logs in a bucket."""

import gzip

from benchmarks.servers.seaweed import BUCKET
from hs_assets.conversations.ingest import ingest
from hs_assets.store.store import Store
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.reading import lines, source
from hs_assets_tests.support.tiny import sums


def test_only_new_objects_are_fetched_and_their_times_decide_the_window(s3, tmp_path, monkeypatch):
    for name, value in (s3.credentials | s3.settings).items():
        monkeypatch.setenv(name, value)
    logs = source(f"s3://{BUCKET}/gateway", window=4)
    for night in range(3):
        s3.fs.pipe_file(
            f"{BUCKET}/gateway/{night}.log.gz", gzip.compress(lines(sums(3 * night, 3 * night + 3)).encode())
        )
        since = len(s3.requests)
        snapshot = ingest(logs, Store(tmp_path), Progress())
        fetched = {path for method, path, *_ in s3.requests[since:] if method == "GET" and "/gateway/" in path}
        assert fetched == {f"/{BUCKET}/gateway/{night}.log.gz"}
    assert [chunk.absent for chunk in snapshot.chunks] == [[0, 1], []]
