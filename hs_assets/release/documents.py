"""Render a version's model card and its report. Whatever comes from a recipe or a dataset is escaped."""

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
        """Return a scale that covers the values with about four round steps."""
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
    """Return the text on one line, escaped so that Markdown shows it as it is."""
    return re.sub(r"[\\`*_\[\]<>&~|#$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(str(text).split()))


def render_card(context: dict[str, Any]) -> str:
    """Return the model card, in Markdown."""
    return _render("card.md.jinja", context, autoescape=False)


def render_page(name: str, context: dict[str, Any]) -> str:
    """Return an HTML template, such as "report" or "index", filled in. A page loads nothing, and has no script."""
    return _render(f"{name}.html.jinja", context, autoescape=True, finalize=_redacted)


def _render(template: str, context: dict[str, Any], **options: Any) -> str:
    loader = PackageLoader("hs_assets.release")
    jinja = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, **options)
    jinja.filters |= {
        "md": lambda text: escape_markdown(redact(str(text))),
        "json": json.dumps,
        "size": decimal,
        "count": "{:,.0f}".format,
        "fixed": "{:.2f}".format,
        "percent": "{:.0%}".format,
        "change": "{:+.1%}".format,
        "minute": "{:%Y-%m-%d %H:%M} UTC".format,
        "clock": lambda seconds: f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds))),
    }
    text = jinja.get_template(template).render(context, scale=Scale.of)
    return text.encode(errors="replace").decode() + "\n"  # a lone surrogate could not be written


def _redacted(value: Any) -> Any:
    """Return a plain string without secrets. Markup, which is a subclass of str, must stay as it is."""
    return redact(value) if type(value) is str else value
