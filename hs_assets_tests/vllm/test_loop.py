"""The whole loop, round one `vllm serve` that is never restarted."""

from benchmarks.servers.processes import wait_for
from hs_assets.defs.local.instance import local_instance
from hs_assets_tests.support.daemon import AT_ONCE, Daemon
from hs_assets_tests.support.endpoint import endpoint
from hs_assets_tests.support.nights import STRICT, write_recipe
from hs_assets_tests.support.project import COMMAND
from hs_assets_tests.support.serving import Server, flags, running, target_of_two_kinds
from hs_assets_tests.support.tiny import sums


def test_new_traffic_is_noticed_learnt_delivered_and_rolled_back(project, cli, tmp_path):
    project.target = target_of_two_kinds(tmp_path / "target")
    project.data(sums(0, 64), "logs/first.jsonl")
    server, folder, events = Server(), tmp_path / "draft", []
    watch = [*COMMAND, "release", "demo", "--out", folder, "--watch"]
    with (
        endpoint(lambda path, headers, body: events.append(body["event"]) or (200, {})) as webhook,
        local_instance() as instance,
        running(watch, HS_ASSETS_TICK_SECONDS="1") as watcher,
    ):
        write_recipe(
            project,
            dataset={"path": "logs", "chunk_rows": 64},
            draft={"epochs": 12},
            states={"engine": "torch"},
            evaluation={"max_tokens": 32},
            release=STRICT | {"webhook": webhook},
            monitor={"metrics_url": server.metrics_url, "min_steps": 40, "patience": 2},
            automation=AT_ONCE | {"new_files": "nightly", "min_new_share": 2},  # so only a drop starts a refresh
        )
        daemon = Daemon(project, instance)
        assert daemon.settle()[-1] == "release v0001"
        wait_for("the delivery", (folder / "release.json").exists, 60)
        assert daemon.monitor() == "WARN"  # no server is up yet

        with server.serving(project.status()["drafts"][0], folder):
            server.traffic(sums(100, 116))
            assert daemon.monitor() == "passed"

            answers, first_length = server.measure(flags(200, 202))
            project.data(server.traffic(flags(0, 24)), "logs/monday.jsonl")
            assert daemon.monitor() == "passed" and daemon.settle() == []  # one bad window is no lasting drop
            project.data(server.traffic(flags(24, 48)), "logs/tuesday.jsonl")
            assert daemon.monitor() == "ERROR"

            assert daemon.settle()[-1] == "release v0002"
            assert project.status()["drafts"][1]["new_rows"] == 48
            server.wait_for_version("v0002")
            daemon.monitor()
            same_answers, second_length = server.measure(flags(200, 202))
            assert same_answers == answers and second_length > 1.5 * first_length
            server.traffic(flags(100, 116))
            assert daemon.monitor() == "passed"

            assert cli("rollback", "demo.yaml")[0] == 0
            assert server.answers_until("v0001", flags(200, 202)) == {tuple(answers)}
            assert server.measure(flags(200, 202)) == (answers, first_length)

    assert events == ["released", "acceptance_dropped", "released", "rolled_back"]
    assert watcher.returncode == 0
