"""Ticks and runs on a real instance, in this process, as Dagster's daemon would make them."""

import dagster as dg
from dagster._core.storage.defs_state.base import set_defs_state_storage

from hs_assets.defs import queries
from hs_assets.defs.recipes import definitions_for
from hs_assets.defs.resources import STORE

AT_ONCE = {"settle_seconds": 0, "retry_seconds": 0}


def repository(folder):
    with set_defs_state_storage(None):  # Dagster may still point at the instance of an earlier test
        return definitions_for(folder).get_repository_def()


def sensor_context(instance, repository):
    """Return a sensor's context, with the store resource as the daemon gives it."""
    resources = {STORE: repository.get_top_level_resources()[STORE]}
    return dg.build_sensor_context(instance, repository_def=repository, resources=resources)


def describe(request):
    """Return a request in short, such as `states 0-3`."""
    stage = request.asset_selection[0].path[-1] if request.asset_selection else "pin"
    first, last = (key.lstrip("0") or key[:1] for key in queries.span(request))
    return f"{stage} {first}-{last}" if first != last else f"{stage} {first}".strip()


class Daemon:
    def __init__(self, project, instance):
        self.project, self.instance, self.said = project, instance, None
        self.repository = repository(project.folder)

    def tick(self):
        context = sensor_context(self.instance, self.repository)
        result = self.repository.get_sensor_def("reconcile").evaluate_tick(context)
        self.said = result.skip_message
        return result.run_requests

    def night(self, name="demo"):
        return self.scheduled(f"nightly_{name}")

    def monitor(self, name="demo"):
        """Run the monitor as its schedule does, and return "passed", or the severity of its failed check."""
        [request] = self.scheduled(f"monitor_{name}")
        assert self.execute(request)
        [check] = self.result.get_asset_check_evaluations()
        print(check.description)
        return "passed" if check.passed else check.severity.value

    def scheduled(self, name):
        schedule = self.repository.get_schedule_def(name)
        context = dg.build_schedule_context(self.instance, repository_def=self.repository)
        return [r.with_replaced_attrs(job_name=schedule.job_name) for r in schedule.evaluate_tick(context).run_requests]

    def execute(self, request, run_id=None):
        job, selection = self.repository.get_job(request.job_name), request.asset_selection
        options = {"instance": self.instance, "tags": request.tags, "asset_selection": selection, "run_id": run_id}
        self.result = job.execute_in_process(queries.QUIET, raise_on_error=False, **options)
        return self.result.success

    def queue(self, request, status=dg.DagsterRunStatus.NOT_STARTED):
        """Add a run that nothing executes."""
        selection = frozenset(request.asset_selection) if request.asset_selection else None
        run = dg.DagsterRun(request.job_name, tags=request.tags, asset_selection=selection, status=status)
        return self.instance.add_run(run)

    def settle(self, until=None):
        """Tick and run until nothing is requested, or `until` is. Returns the runs, with a ! after each failure."""
        log = []
        while (requests := self.tick()) and not any(describe(r).split()[0] == until for r in requests):
            log += [describe(request) + ("" if self.execute(request) else "!") for request in requests]
            assert len(log) < 40, log
        return log
