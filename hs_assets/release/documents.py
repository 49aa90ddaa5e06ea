"""A version's model card and its report. Whatever comes from a recipe or a dataset is escaped."""

import json
import math
import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.filesize import decimal

from hs_assets.utils.secrets import redact


@dataclass(frozen=True)
class Scale:
    """Maps values to an SVG coordinate, between round limits."""

    ticks: list[float]
    start: float
    end: float

    @classmethod
    def of(cls, values: list[float], start: float, end: float) -> "Scale":
        low, high = min(values), max(values)
        rough = (high - low or 1) / 4
        power = 10 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * 0.8)
        first = math.floor(low / step + 1e-9)
        last = max(first + 1, math.ceil(high / step - 1e-9))
        return cls([round(n * step, 10) for n in range(first, last + 1)], start, end)

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


def escape_markdown(text: object) -> str:
    """Text that stays text in Markdown, on one line."""
    return re.sub(r"[\\`*_\[\]<>&~|#$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(str(text).split()))


def card(facts: dict[str, Any]) -> str:
    return _render("card.md.jinja", facts, autoescape=False)


def render_report(facts: dict[str, Any]) -> str:
    return _render("report.html.jinja", facts, autoescape=True, finalize=_hidden)


def _render(template: str, facts: dict[str, Any], **options: Any) -> str:
    loader = PackageLoader("hs_assets.release", "")
    jinja = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, **options)
    jinja.filters |= {
        "md": lambda text: escape_markdown(redact(str(text))),
        "json": json.dumps,
        "size": decimal,
        "count": "{:,.0f}".format,
        "fixed": "{:.2f}".format,
        "percent": "{:.0%}".format,
        "change": "{:+.1%}".format,
        "clock": lambda seconds: f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds))),
    }
    return jinja.get_template(template).render(facts, scale=Scale.of).encode(errors="replace").decode() + "\n"


def _hidden(value: Any) -> Any:
    return redact(value) if type(value) is str else value
