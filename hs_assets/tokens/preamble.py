"""Jinja that is put before a chat template, so that it prints the same text under every release of transformers.

transformers hands a template plain JSON data only, and leaves out a message's keys whose value is null. Whatever else
a template needs is therefore defined in Jinja itself. Each preamble ends in a line break, which Jinja trims, so that
the template still starts at the start of a line.
"""

import json
import re
from datetime import date

DIRECTIVE = re.compile(r"%[-_0^#]?[EO]?[A-Za-z]")

# Templates such as DeepSeek-R1's print an extra, empty turn after a tool call unless its content is null.
NULL_CONTENT = (
    "{% set with_nulls = namespace(messages=[]) %}"
    "{% for message in messages %}"
    "{% set whole = dict({'role': message.role, 'content': none}, **message) %}"
    "{% set with_nulls.messages = with_nulls.messages + [whole] %}"
    "{% endfor %}"
    "{% set messages = with_nulls.messages %}\n"
)


def fixed_date(today: date, formats: str) -> str:
    """Return a macro that replaces transformers' `strftime_now` with one that always prints `today`.

    `formats` is any text that holds every date format that the template may ask for.
    """
    values = [[directive, today.strftime(directive)] for directive in sorted(set(DIRECTIVE.findall(formats)))]
    return (
        "{% macro strftime_now(format) %}"
        "{% for piece in format.split('%%') %}"
        "{% set filled = namespace(text=piece) %}"
        f"{{% for directive, value in {json.dumps(values)} %}}"
        "{% set filled.text = filled.text.replace(directive, value) %}"
        "{% endfor %}"
        "{{ filled.text }}{{ '' if loop.last else '%' }}"
        "{% endfor %}"
        "{% endmacro %}\n"
    )
