"""The `monitor` section: where production's acceptance is read, and what counts as a drop."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveInt

from hs_assets.recipe.section import Section, Text
from hs_assets.recipe.urls import HttpUrl


class MonitorSettings(Section):
    metrics_url: Annotated[list[HttpUrl], BeforeValidator(lambda urls: [urls] if isinstance(urls, str) else urls)] = []
    """The `/metrics` URL of the vLLM that serves the released draft, or a list of them. Every address of an `http`
    host is read. `$NAME` takes a URL from the environment. Default: none, and there is no `monitor` asset."""
    cron: Text | None = "*/15 * * * *"
    """When the schedule reads the metrics, as a cron expression in `automation.timezone`. `null` turns it off."""
    tolerance: float = Field(default=0.1, ge=0, le=1)
    """The share of the evaluation's acceptance length by which production may fall short."""
    min_steps: PositiveInt = 2000
    """The fewest decoding steps that are judged together, as one window. Readings are added up until they have so
    many."""
    patience: PositiveInt = 4
    """How many windows in a row must fall short before the check fails and a refresh is requested."""
