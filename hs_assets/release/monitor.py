"""Records what production accepted since the last reading, and notices a lasting drop."""

from datetime import UTC, datetime, timedelta

from hs_assets.pipeline.drafts import evaluation_of
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe.monitor import MonitorSettings
from hs_assets.registry.eval_reports import EvaluationReport
from hs_assets.registry.production import Baseline, Counts, Drop, Production, Reading, read_production
from hs_assets.registry.releases import Releases
from hs_assets.release.scrape import Engine, scrape
from hs_assets.store import paths

BASELINES_KEPT = timedelta(days=1)  # of an engine that is down, or that a load balancer has not chosen


def take_reading(pipeline: Pipeline, releases: Releases) -> tuple[Production, int]:
    """Read the servers and store the result. Returns it, and how many engines were seen to serve the released draft."""
    version = releases.require_released()
    settings = pipeline.recipe.monitor
    production = read_production(pipeline.store, pipeline.recipe.name)
    _, report = evaluation_of(pipeline, version.inputs)
    mismatch = _temperature_mismatch(version.name, report, pipeline.recipe.evaluation.temperature)
    expected = _expected(report) or production.expected.get(version.name, [])
    production.expected[version.name] = [] if mismatch else expected

    now = datetime.now(UTC)
    engines, problems = scrape(settings.metrics_url)
    last_time = production.readings[-1].time if production.readings else now
    increases = []
    for engine in engines:
        current = Baseline(**dict(engine.counts), time=now, draft=_served_draft(engine, releases))
        if current.draft == releases.pointer.draft:
            increases.append(_increase(production.baselines.get(engine.id), current, engine.started, last_time))
        else:
            problems.append(f"{engine.host} does not serve {version.name} yet. Deliver it, and restart the server.")
        production.baselines[engine.id] = current
    if mismatch:
        problems.append(mismatch)
    elif not expected:
        problems.append(f"{version.name} has no evaluation to compare with. `hs-assets run` evaluates the newest.")

    production.baselines = {key: one for key, one in production.baselines.items() if now - one.time < BASELINES_KEPT}
    production.problems = list(dict.fromkeys(problems))
    production.add(Reading(**dict(Counts.total(increases)), time=now, version=version.name))
    production.drop = _lasting_drop(production, releases, settings)
    pipeline.store.replace(paths.production(pipeline.recipe.name), production)
    return production, len(increases)


def _temperature_mismatch(version: str, report: EvaluationReport, temperature: float | None) -> str | None:
    """Return a warning if the version was evaluated at another temperature than the recipe sets."""
    if not report.figures or temperature in (None, report.temperature):
        return None
    return (
        f"{version} was evaluated at temperature {report.temperature:g}, and evaluation.temperature is now "
        f"{temperature:g}. Materialize its partition of `evaluation` in Dagster's UI."
    )


def _expected(report: EvaluationReport) -> list[float]:
    """Return the evaluation's acceptance by position, for the options of the serving command."""
    is_probabilistic = "draft_sample_method" in (report.serving_options or {})
    figures = report.probabilistic if is_probabilistic else report.figures
    return figures["per_position"] if figures else []


def _served_draft(engine: Engine, releases: Releases) -> str | None:
    """Return the store path of an engine's draft: the one that it names, or else the release in force at its start."""
    if engine.version:
        return releases.draft_path(engine.version) if engine.version in releases.versions else None
    if engine.started is None:
        return releases.pointer.draft
    earlier = [decision for decision in releases.decisions if decision.time.timestamp() <= engine.started]
    return earlier[-1].draft if earlier else None


def _increase(before: Baseline | None, now: Baseline, started: float | None, last_reading: datetime) -> Counts:
    """Return what an engine has counted since its last reading, or nothing if that may be another draft's."""
    if before is None:
        is_new = started is not None and started > last_reading.timestamp()
        return now if is_new else Counts()
    if before.draft != now.draft:
        return Counts()
    if increase := now.since(before):
        return increase
    # After a restart, an engine that has a start time gets another id. So only one that has none may have restarted.
    return now if started is None else Counts()


def _lasting_drop(production: Production, releases: Releases, settings: MonitorSettings) -> Drop | None:
    """Return the drop that the latest reading begins or continues."""
    reading = production.readings[-1]
    short = production.short_windows(reading.version, settings)
    if len(short) < settings.patience:
        return None
    if production.drop and production.drop.version == reading.version:
        return production.drop
    length, expected = production.lengths(Counts.total(short), reading.version)
    newest = list(releases.versions)[-1]
    return Drop(version=reading.version, time=reading.time, newest_version=newest, length=length, expected=expected)
