"""A version's report in Chromium. Screenshots go to pytest's temporary folder, or to SCREENSHOTS."""

import os
import shutil
from datetime import UTC, datetime, timedelta
from itertools import product
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from hs_assets.pipeline.drafts import evaluation_of
from hs_assets.registry.production import Production, Reading
from hs_assets.registry.speeds import Speed
from hs_assets.store import paths
from hs_assets_tests.support.commands import run_command
from hs_assets_tests.support.nights import diverge, fitted_target, night, write_recipe
from hs_assets_tests.support.tiny import sums
from hs_assets_tests.support.ui import FLAGS

MARKUP = "</pre><img src=x onerror=alert(1)><script>alert(2)</script>"


def test_the_report_stands_alone_fits_a_phone_and_shows_data_as_text(project, tmp_path, monkeypatch):
    rows = [row | {"question": row["question"] + MARKUP} for row in sums(0, 96)]
    write_recipe(
        project,
        release={"tolerance": 0.01},
        datasets={MARKUP[:40]: {"path": "data.jsonl"}},
        target={"model": str(fitted_target(tmp_path / "model", rows))},
    )
    prompt = rows[0]["question"]  # the tiny target can answer no other kind
    for module in ("runner", "serving"):
        monkeypatch.setattr(f"hs_assets.evaluation.{module}.SAMPLE_PROMPT", prompt)
    project.data(rows[:64])
    night(project)
    project.data(rows)
    diverge(monkeypatch)
    night(project)
    first, second = (Path(draft["report"]).as_uri() for draft in project.status()["drafts"])

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page, events = browser.new_page(offline=True), []
        for name in ("request", "console", "dialog", "pageerror"):
            page.on(name, lambda event, name=name: events.append((name, getattr(event, "url", None))))
        page.goto(first)
        expect(page.locator(".badge")).to_have_text("Passed the gate")
        expect(page.locator(".prompt")).to_have_text(prompt)
        expect(page.locator("#answer")).to_contain_text("The value of the sum is")
        marked = "".join(page.locator("#answer mark").all_inner_texts())
        assert len(marked) > 10 and not marked.startswith("T")  # the first token is always the target's
        page.goto(second)
        expect(page.locator(".badge")).to_have_text("Refused")
        expect(page.get_by_role("row", name=f"dataset {MARKUP[:40]}").first).to_contain_text("worse")
        expect(page.get_by_role("img")).to_have_count(3)
        for width, scheme in ((1200, "light"), (390, "dark")):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate("document.documentElement.scrollWidth") == width
            page.screenshot(
                path=Path(os.environ.get("SCREENSHOTS") or tmp_path, f"report-{scheme}.png"), full_page=True
            )
        browser.close()
    assert events == [("request", first), ("request", second)]


def test_the_first_screen_has_every_load_and_the_index_has_productions_chart(project, tmp_path):
    project.target = fitted_target(tmp_path / "model", sums(0, 80))
    write_recipe(project)
    for rows in (64, 80):
        project.data(sums(0, rows))
        night(project)
    pipeline = project.pipeline()
    version = pipeline.versions()[-1]
    evaluation = evaluation_of(pipeline, version.inputs)[1]
    evaluation.accelerator = True
    evaluation.speeds = [
        Speed(
            concurrency=concurrency,
            draft_length=length,
            tokens_per_second=rate,
            repeats=[rate - length, rate + length, rate, rate],
        )
        for concurrency, drafted in ((1, 186), (8, 141), (32, 93))
        for length, rate in ((0, 100), (3, drafted))
    ]
    pipeline.store.replace(paths.last_evaluation(version.inputs.fingerprint), evaluation)
    production = Production(expected={"v0001": [0.8, 0.6], "v0002": [0.8, 0.7]})
    for hour in range(48):
        accepted = [80 - hour % 3 - 30 * (20 < hour < 30), 62 - hour % 5]
        time = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(hours=hour)
        production.add(
            Reading(
                steps=100, verified=[100, 100], accepted=accepted, time=time, version="v0001" if hour < 30 else "v0002"
            )
        )
    pipeline.store.replace(paths.production("demo"), production)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(offline=True)
        for (width, scheme), name in product(((1200, "light"), (390, "dark")), ("timed", "index")):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            page.goto(
                run_command(
                    "report", pipeline.recipe.file, "--out", tmp_path / f"{name}.html", *["--index"] * (name == "index")
                ).output.strip()
            )
            page.screenshot(
                path=Path(os.environ.get("SCREENSHOTS") or tmp_path, f"{name}-{scheme}.png"), full_page=True
            )
            assert page.evaluate(
                "[...document.querySelectorAll('html, section')].every(e => e.scrollWidth <= e.clientWidth)"
            )
            if name == "index":
                expect(page.get_by_role("row", name="v0002")).to_contain_text("0.93\u20131.86")
                expect(page.get_by_role("img")).to_be_in_viewport(ratio=1)
            else:
                expect(page.locator(".advice")).to_be_in_viewport(ratio=1)
                expect(page.locator(".advice")).to_contain_text("with 32 requests at once, it is 7.0% slower")
                expect(page.locator(".loads b")).to_contain_text(["1.86", "1.41", "0.93"])
        browser.close()
