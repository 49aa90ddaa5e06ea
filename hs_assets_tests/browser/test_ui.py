"""`hs-assets ui` with its daemon, in Chromium. Screenshots go to pytest's temporary folder, or to SCREENSHOTS."""

import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests
from playwright.sync_api import expect, sync_playwright

from hs_assets.defs import keys
from hs_assets.defs.local.instance import dagster_home
from hs_assets.pipeline.pipeline import sources_of
from hs_assets.recipe import load_recipe
from hs_assets.stages.table import VERSIONED_NAMES
from hs_assets_tests.support.endpoint import endpoint
from hs_assets_tests.support.project import COMMAND
from hs_assets_tests.support.tiny import sums
from hs_assets_tests.support.ui import FLAGS

SECONDS = 600
COUNTS = "{ assetNodes { assetKey { path } partitionStats { numMaterialized } } }"
BACKFILLS = "{ partitionBackfillsOrError { ... on PartitionBackfills { results { status } } } }"


def wait_for(condition):
    deadline = time.monotonic() + SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(2)
    return found


def ask(url, query):
    with suppress(requests.ConnectionError), requests.Session() as session:
        session.trust_env = False
        return next(iter(session.post(f"{url}/graphql", json={"query": query}).json()["data"].values()))


def materialized(url):
    nodes = [node for node in ask(url, COUNTS) if node["partitionStats"]]
    return {node["assetKey"]["path"][-1]: node["partitionStats"]["numMaterialized"] for node in nodes}


@contextmanager
def ui(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"HS_ASSETS_RECIPES": str(project.folder), "HS_ASSETS_TICK_SECONDS": "4"}
    with open(dagster_home() / "dagster.yaml", "a") as settings:
        settings.write("run_queue: {dequeue_interval_seconds: 1}\n")
    with subprocess.Popen([*COMMAND, "ui", "--port", str(port)], cwd=project.folder, env=environment) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            assert wait_for(lambda: ask(url, COUNTS) or process.poll()) and process.poll() is None
            yield url
        finally:
            process.terminate()


@contextmanager
def browse(url):
    """Closed between looks: an open page polls, and takes a core from the runs."""
    assert shutil.which("chromium"), "Install Chromium, such as Debian's `chromium`, and put it on PATH."
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(base_url=url, viewport={"width": 2700, "height": 700})
        page.set_default_timeout(120_000)
        page.route(lambda address: not address.startswith(f"{url}/"), lambda route: route.abort())
        yield page
        browser.close()


def open_graph(page):
    page.goto("/asset-groups")
    page.get_by_role("button", name="Hide navigation").click()
    page.get_by_role("button", name="panel_show_right", exact=True).click()
    page.get_by_role("img", name="unfold_more").first.wait_for()
    page.keyboard.press("Alt+e")  # expands the groups
    page.get_by_text("evaluation", exact=True).wait_for()


def materialize_all(url, shot):
    """Press the button, and return the statuses of all backfills once they have ended."""
    before = len(ask(url, BACKFILLS)["results"])
    with browse(url) as page:
        open_graph(page)
        page.screenshot(path=shot)
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_role("button", name="Launch backfill").click()
        wait_for(lambda: len(ask(url, BACKFILLS)["results"]) > before)

    def statuses():
        found = [backfill["status"] for backfill in ask(url, BACKFILLS)["results"]]
        return "REQUESTED" not in found and found

    return wait_for(statuses)


@pytest.fixture
def monitor():
    """The settings of a monitor whose server is not ready, which must not hold up a launch."""
    with endpoint(lambda *_: (503, {})) as url:
        yield {"metrics_url": url}


def test_one_launch_ends_in_a_release_and_a_misspelt_recipe_shows_its_message(project, tmp_path, monitor):
    """One story, because the UI takes long to start. The home is empty, and the sensor is off until the end."""
    shots = Path(os.environ.get("SCREENSHOTS") or tmp_path)
    project.data(sums(0, 24), "drop.jsonl")
    datasets = {"support": {"path": "drop.jsonl", "chunk_rows": 8}}
    recipe = load_recipe(project.recipe(datasets=datasets, cluster={"chunks_per_op": 4}, monitor=monitor))
    assets = {stage: keys.asset_key(stage, recipe, *sources_of(recipe)) for stage in ("tokens", "states")}
    assets |= {stage: keys.asset_key(stage, recipe) for stage in VERSIONED_NAMES}
    assert not project.store.parent.exists()

    with ui(project) as url:
        assert set(materialized(url).values()) == {0}
        assert materialize_all(url, shots / "before.png") == ["COMPLETED_SUCCESS"]
        assert materialized(url) == {"conversations": 3, "tokens": 3, "states": 3} | dict.fromkeys(VERSIONED_NAMES, 1)
        assert project.status()["released"] == "v0001"

        with browse(url) as page:
            open_graph(page)
            expect(page.get_by_text("dataset_support").first).to_be_visible()
            expect(page.get_by_text("100% filled")).to_have_count(6)
            page.screenshot(path=shots / "asset-graph.png")
            page.set_viewport_size({"width": 1400, "height": 1100})
            for stage, partition, shown in (
                ("tokens", "000000", re.compile(r"⟦\(\d+\)<end>⟧")),
                ("draft", "v0001", "loss_plot"),
                ("evaluation", "v0001", "Accepted"),
                ("release", "v0001", "report.html"),
                ("release", "v0001", "acceptance_length"),
                ("release", "v0001", "vllm serve"),
            ):
                page.goto(f"/assets/{assets[stage].to_user_string()}?view=partitions&partition={partition}")
                expect(page.get_by_text(shown).first).to_be_visible()
                page.screenshot(path=shots / f"{stage}.png")
            page.goto(f"/assets/{assets['release'].to_user_string()}")
            reports = page.locator('a[href^="http://127.0.0.1:"][href$="/demo/"]').first.get_attribute("href")
            page.screenshot(path=shots / "release-overview.png")
            page.route(f"{reports}**", lambda route: route.continue_())
            page.goto(reports)
            page.get_by_role("link", name="v0001").click()
            expect(page.locator(".badge")).to_have_text("Released")

        project.recipe("misspelt", drft={})
        with browse(url) as page:
            page.goto("/asset-groups")
            page.get_by_role("button", name="Reload definitions").click()
            wait_for(lambda: any(node["assetKey"]["path"][0] == "broken_recipes" for node in ask(url, COUNTS)))
        with browse(url) as page:
            page.set_viewport_size({"width": 2700, "height": 1200})
            open_graph(page)
            page.get_by_text("misspelt.yaml", exact=True).last.click()
            expect(page.get_by_text(re.compile("unknown key .*drft")).first).to_be_visible()
            page.screenshot(path=shots / "broken.png")

        # The sensor, once it is switched on, finds a new recipe beside the broken one.
        with browse(url) as page:
            page.goto("/automation")
            page.get_by_role("link", name="reconcile").click()
            page.get_by_text("Takes new files and new recipes").wait_for()
            switch = page.get_by_role("checkbox").first
            expect(switch).not_to_be_checked()
            switch.dispatch_event("click")  # the input lies hidden behind its picture
            expect(switch).to_be_checked()
        project.recipe("second", datasets=datasets, draft={"epochs": 1, "batch_tokens": 256, "seed": 1})
        wait_for(lambda: project.status("second")["stages"]["evaluation"]["done"])
        assert (project.count("states"), project.count("drafts")) == (3, 2)
