"""Several processes filling one store: the GPUs of a machine, and the tasks of a job array."""

import multiprocessing

import pytest

from hs_assets.stages.worker import Worker
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.tiny import sums

pytestmark = pytest.mark.slow


def test_shards_are_disjoint_and_a_later_run_adopts_them(project, cli):
    project.data(sums(0, 40))
    project.recipe()
    counts = []
    for shard in ("0/2", "2/2", "1/2"):  # the second is the first, requeued
        assert cli("run", "demo.yaml", "--until", "states", "--shard", shard)[0] == 0
        counts.append(project.count("states"))
    assert counts == [3, 3, 5]
    before = project.committed("states")
    project.run()
    assert project.committed("states") == before
    assert project.status()["drafts"][0]["released"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--shard", "0/2"], "needs --until states"),
        *((["--until", "states", "--shard", shard], "Write I/N") for shard in ("3/2", "0/0", "/8", "one")),
    ],
)
def test_a_wrong_shard_is_refused_before_any_work(project, cli, options, words):
    project.data(sums(0, 8))
    code, _, error = cli("run", project.recipe(), *options)
    assert (code, words in error, project.count("conversations")) == (1, True, 0)


def test_each_gpu_gets_a_process_and_the_run_only_reports(project, monkeypatch):
    """The processes are real. With no GPU behind these names, they compute on the CPU."""
    from hs_assets.defs.local.run import run

    class Counted(Progress):
        def start(self, label, total, unit, done=0):
            self.total, self.done = total, done

        def advance(self, amount, note=""):
            self.done += amount

    project.data(sums(0, 24))
    project.recipe(cluster={"gpus": {"states": 2}})
    monkeypatch.setattr("hs_assets.utils.device.visible_gpus", lambda: ["90", "91", "92", "93", "94"])
    monkeypatch.setattr(Worker, "load", lambda *_: pytest.fail("the first process loaded the target"))
    run(project.pipeline(), "states", progress := Counted())
    assert project.count("states") == 3
    assert progress.done == progress.total == project.status()["stages"]["states"]["tokens"]


def test_a_killed_process_leaves_its_chunks_and_stops_no_other(project, monkeypatch, capsys):
    from hs_assets.stages.local_parallel import compute_in_parallel
    from hs_assets.stages.table import stage_named

    class Killer(Progress):
        def say(self, message):
            for process in multiprocessing.active_children():
                if process.name == "GPU 90":
                    process.kill()

    project.data(sums(0, 32))
    project.recipe()
    pipeline = project.tokenize()
    digests = [chunk.digest for chunk in pipeline.inputs().chunks]
    monkeypatch.setattr("hs_assets.utils.device.visible_gpus", lambda: ["90", "91"])
    compute_in_parallel(stage_named("states"), Worker(Killer()), pipeline, digests)
    assert [bool(pipeline.artifact("states", digest).committed()) for digest in digests] == [False, True] * 2
    assert "GPU 90 stopped, and its chunks will be tried again: GPU 90 ended with signal 9\n" in capsys.readouterr().err
