"""Posts a recipe's events to `release.webhook`.

The events are worked out from the store, and the store records which were delivered. So whichever process comes next
sends what an earlier one could not, and each event arrives at least once.
"""

import html
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import requests
from pydantic import Field

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.retry_state import given_up, read_retry_state
from hs_assets.recipe.urls import host_of, resolve_url
from hs_assets.registry.production import read_production
from hs_assets.registry.releases import Pointer, Releases
from hs_assets.registry.versions import natural_order
from hs_assets.store import paths
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Record
from hs_assets.utils.errors import UserError
from hs_assets.utils.secrets import redact

EVENT_FORMAT = 1
MAX_AGE = timedelta(days=1)  # of an event that is still sent
TIMEOUT_SECONDS = 5
RETRY_PAUSES = (0.5, 2, 4)  # seconds

Event = tuple[datetime, str, str, dict[str, Any]]  # its time, its kind, a sentence, and its other fields


class SentEvents(Record):
    """The ids of the recent events that the webhook has accepted."""

    ids: list[str] = Field(default=[])


def send_events(pipeline: Pipeline, pauses: Sequence[float] = RETRY_PAUSES) -> str | None:
    """Post the events that have not been delivered, oldest first. Returns a warning if some are left."""
    recipe, store = pipeline.recipe, pipeline.store
    if not recipe.release.webhook:
        return None
    try:
        bodies = _recent_events(pipeline)
        record = store.read(paths.sent_events(recipe.name), SentEvents) or SentEvents()
        sent = [body["id"] for body in bodies if body["id"] in record.ids]
        for body in bodies:
            if body["id"] not in sent:
                _post(resolve_url(recipe.release.webhook, "release.webhook"), body, pauses)
                sent.append(body["id"])
                store.replace(paths.sent_events(recipe.name), SentEvents(ids=sent))
    except UserError as error:
        return f"An event was not sent: {error} The next run or the sensor `releases` sends it, for up to a day."
    return None


def _recent_events(pipeline: Pipeline) -> list[dict[str, Any]]:
    """Return the bodies of the events of the last day, oldest first."""
    name = pipeline.recipe.name
    releases = pipeline.releases()
    events = [*_decisions(releases), *_drops(releases), *_failures(pipeline)]
    bodies = []
    for when, kind, sentence, fields in sorted(events, key=lambda event: event[0]):
        if datetime.now(UTC) - when < MAX_AGE:
            body = {"format": EVENT_FORMAT, "event": kind, "recipe": name, "time": when.isoformat(), **fields}
            text = html.escape(redact(f"{name}: {sentence}"), quote=False)  # or Slack would read <...> as a command
            bodies.append({"id": fingerprint(body), **body, "text": text})
    return bodies


def _decisions(releases: Releases) -> Iterator[Event]:
    for before, decision in zip([Pointer(), *releases.decisions], releases.decisions, strict=False):
        if kind := _kind_of(decision, before):
            sentence = f"{decision.version} is {'released' if decision.passed else kind}. {decision.why}"
            fields = {"version": decision.version, "released": decision.released, "previous": before.released}
            yield decision.time, kind, sentence, fields


def _kind_of(decision: Pointer, before: Pointer) -> str | None:
    """Return the kind of event that a decision is, or None if it only confirms the release."""
    if not decision.passed:
        return "withdrawn" if decision.released != before.released else "refused"
    if decision.released == before.released:
        return None
    is_earlier = natural_order(decision.released or "") < natural_order(before.released or "")
    return "rolled_back" if is_earlier else "released"


def _drops(releases: Releases) -> Iterator[Event]:
    drop = read_production(releases.store, releases.recipe).drop
    if drop and drop.version == releases.pointer.released:  # the record keeps an ended drop until the next reading
        sentence = (
            f"The acceptance length of {drop.version} has dropped to {drop.length:.2f} in production, "
            f"against {drop.expected:.2f} in its evaluation."
        )
        fields = {"version": drop.version, "acceptance_length": drop.length, "expected_length": drop.expected}
        yield drop.time, "acceptance_dropped", sentence, fields


def _failures(pipeline: Pipeline) -> Iterator[Event]:
    """Yield the work that the sensor has given up on. Its error is left out, since an error may quote a row."""
    for failure in given_up(read_retry_state(pipeline.store, pipeline.recipe), pipeline.recipe):
        work = " ".join(filter(None, [failure.stage, failure.dataset, failure.partition]))
        sentence = f"Gave up on {work} after {failure.attempts} attempts. `hs-assets status` says why."
        fields = failure.model_dump(include={"stage", "dataset", "partition", "attempts"})
        yield datetime.fromtimestamp(failure.at, UTC), "gave_up", sentence, fields


def _post(url: str, body: dict[str, Any], pauses: Sequence[float]) -> None:
    """Post one event. urllib3's own retries are not used, because they log the URL's path."""
    for pause in (0, *pauses):
        time.sleep(pause)
        try:
            with requests.post(url, json=body, timeout=TIMEOUT_SECONDS, allow_redirects=False, stream=True) as reply:
                if reply.status_code // 100 == 2:
                    return
                problem = f"answered with status {reply.status_code}"
        except (OSError, ValueError) as error:  # requests wraps only some of these, and their text holds the URL
            problem = f"cannot be reached ({type(error).__name__})"
    raise UserError(f"release.webhook, at {host_of(url)}, {problem}.")
