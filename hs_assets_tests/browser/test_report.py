"""A version's report in Chromium. Screenshots go to pytest's temporary folder, or to SCREENSHOTS."""

import os
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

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
    monkeypatch.setattr("hs_assets.evaluation.serving.SAMPLE_PROMPT", prompt)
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
        expect(page.locator(".badge")).to_have_text("Released")
        expect(page.locator(".prompt")).to_have_text(prompt)
        expect(page.locator("#answer")).to_contain_text("The value of the sum is")
        marked = "".join(page.locator("#answer mark").all_inner_texts())
        assert len(marked) > 10 and not marked.startswith("T")  # the first token is always the target's
        page.goto(second)
        expect(page.locator(".badge")).to_have_text("Not released")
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
