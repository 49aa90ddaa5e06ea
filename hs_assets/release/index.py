"""The page that lists a recipe's versions and charts production's acceptance. It needs only the store."""

from itertools import groupby
from typing import Any

from hs_assets.registry.eval_reports import last_report
from hs_assets.registry.groups import ALL_PROMPTS
from hs_assets.registry.production import Counts, Production, read_production
from hs_assets.registry.releases import Releases
from hs_assets.registry.speeds import speedups
from hs_assets.registry.tables import reported_lengths
from hs_assets.registry.versions import Version
from hs_assets.release.advice import served_speeds, state_of
from hs_assets.release.documents import render_page


def render_index(releases: Releases, with_links: bool) -> str:
    """Return the page. Its links lead to the reports on the server that serves it."""
    production = read_production(releases.store, releases.recipe)
    lengths = reported_lengths(releases, list(releases.versions))

    def row(version: Version) -> dict[str, Any]:
        evaluation = last_report(releases.store, version.inputs)
        loads = served_speeds(speedups(evaluation.speeds), evaluation.serving_options) if evaluation else []
        served = Counts.total(reading for reading in production.readings if reading.version == version.name)
        return {
            "name": version.name,
            "has_link": with_links and version.name in lengths,
            "state": state_of(releases, version.name),
            "decision": releases.gate_decision(version.name),
            "length": lengths.get(version.name, {}).get(ALL_PROMPTS),
            "production_length": served.length,
            "speedups": sorted(load["speedup"] for load in loads if load["draft_length"]),
        }

    context = {
        "recipe": releases.recipe,
        "released": releases.pointer.released,
        "versions": releases.store.each(row, reversed(releases.versions.values())),
        "production": production,
        "drop": production.drop if production.drop and production.drop.version == releases.pointer.released else None,
        "stretches": _stretches(production),
    }
    return render_page("index", context)


def _stretches(production: Production) -> list[tuple[str, list[dict[str, Any]]]]:
    """Return each stretch of time in which one version was served, with a point of the chart for each reading."""
    stretches = []
    for version, readings in groupby(filter(lambda one: one.steps, production.readings), lambda one: one.version):
        points = []
        for reading in readings:
            served, expected = production.shown_lengths(reading, version)
            points.append(
                {"time": reading.time, "at": reading.time.timestamp(), "served": served, "expected": expected}
            )
        stretches.append((version, points))
    return stretches
