import json
import time
from datetime import UTC, datetime

import pytest

from hs_assets.pipeline.retry_state import FailureRecord, RetryState, recipe_fingerprint, retry_state_path
from hs_assets.registry.production import Drop, Production
from hs_assets.release import webhook
from hs_assets.store import paths
from hs_assets_tests.support import tiny
from hs_assets_tests.support.endpoint import endpoint
from hs_assets_tests.support.nights import write_recipe


@pytest.fixture
def hook(monkeypatch):
    """Receives the events of $HOOK. It first answers with each of its `failures`."""

    class Hook:
        bodies, failures = [], []

    def answer(path, headers, body):
        if Hook.failures:
            return Hook.failures.pop(0)
        Hook.bodies.append(body)
        return 200, {}

    with endpoint(answer) as url:
        monkeypatch.setenv("HOOK", f"{url}/secret-path")
        yield Hook


def test_each_event_arrives_once_and_in_order_after_an_outage(twice_released, hook, cli):
    write_recipe(twice_released, release={"webhook": "$HOOK"})
    hook.failures += [(503, {}), None]
    warning = webhook.send_events(twice_released.pipeline(), pauses=[0])
    assert "cannot be reached" in warning and "secret-path" not in warning and not hook.bodies

    hook.failures += [(500, {})]
    assert cli("rollback", "demo.yaml")[0] == 0
    assert webhook.send_events(twice_released.pipeline()) is None
    assert [(body["event"], body["previous"], body["released"]) for body in hook.bodies] == [
        ("released", None, "v0001"),
        ("released", "v0001", "v0002"),
        ("rolled_back", "v0002", "v0001"),
    ]
    assert len({body["id"] for body in hook.bodies}) == 3


def test_refusals_withdrawals_and_failures_are_sent_without_secrets_or_rows(released, hook, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    write_recipe(released, release={"webhook": "${HOOK}"})
    pipeline = released.pipeline()
    releases = pipeline.releases()
    releases.decide(lambda: releases.after(["v0001"], version="v0001", passed=False, why="<!here> hf_0123456789"))
    releases.decide(lambda: releases.after([], version="v0001", passed=False))
    failure = FailureRecord(stage="tokens", dataset="main", partition="7", attempts=3, at=time.time(), error="My row")
    state = RetryState(recipe=recipe_fingerprint(pipeline.recipe), troubles={"key": failure})
    pipeline.store.replace(retry_state_path(pipeline.recipe), state)

    assert webhook.send_events(pipeline) is None
    assert [body["event"] for body in hook.bodies] == ["released", "refused", "withdrawn", "gave_up"]
    assert hook.bodies[1]["text"] == "demo: v0001 is refused. &lt;!here&gt; ***"
    assert hook.bodies[3]["partition"] == "7" and "My row" not in json.dumps(hook.bodies)


def test_a_missing_variable_or_a_bad_url_is_named(released, cli):
    write_recipe(released, release={"webhook": "$NOT_SET"})
    assert "names the variable NOT_SET" in webhook.send_events(released.pipeline())
    write_recipe(released, release={"webhook": "hooks.example/secret-path"})
    error = cli("status", "demo.yaml")[2]
    assert "'release.webhook' cannot be" in error and "secret-path" not in error


@pytest.mark.parametrize("start", ["http://127.0.0..1", "http://me:€@127.0.0.1:1", "https://127.0.0.1:1"])
def test_a_url_that_requests_cannot_use_is_only_a_warning(released, monkeypatch, tmp_path, start):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "missing.pem"))
    monkeypatch.setenv("no_proxy", "*")
    write_recipe(released, release={"webhook": f"{start}/secret-path"})
    warning = webhook.send_events(released.pipeline(), pauses=[])
    assert "cannot be reached" in warning and "secret-path" not in warning


@pytest.mark.parametrize("slow", ["hs_assets.release.webhook.send_events", "hs_assets.release.gate.sync_hub"])
def test_a_rollback_that_is_stopped_while_it_waits_says_that_it_happened(twice_released, cli, monkeypatch, slow):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(slow, interrupt)
    status, _, errors = cli("rollback", "demo.yaml")
    assert status == 130 and "v0001 is released. It replaced v0002, which was rolled back." in errors


@pytest.mark.parametrize(("version", "last_event"), [("v0002", "acceptance_dropped"), ("v0001", "released")])
def test_a_drop_is_sent_only_while_its_version_is_released(twice_released, hook, version, last_event):
    write_recipe(twice_released, release={"webhook": "$HOOK"})
    pipeline = twice_released.pipeline()
    drop = Drop(version=version, time=datetime.now(UTC), newest_version=version, length=1.1, expected=2)
    pipeline.store.replace(paths.production("demo"), Production(drop=drop))
    assert webhook.send_events(pipeline) is None
    assert hook.bodies[-1]["event"] == last_event


def test_a_run_that_trains_nothing_sends_what_is_left(released, hook):
    released.run()
    write_recipe(released, release={"webhook": "$HOOK"})
    released.run()
    released.pipeline().store.delete(paths.sent_events("demo"))
    hook.bodies.clear()
    assert released.run() == 0
    assert [body["event"] for body in hook.bodies] == ["released"]

    released.pipeline().store.delete(paths.sent_events("demo"))
    released.data(tiny.sums(0, 60))
    assert released.run(until="tokens") > 0
    assert [body["event"] for body in hook.bodies] == ["released", "released"]
