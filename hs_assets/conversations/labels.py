"""Make short texts from a row or a file name safe to show in reports, model cards and messages."""

import re

LINE_BREAKS = re.compile(r"[\t-\r\x85\u2028\u2029]+")
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # including those that reverse the text


def clean_label(text: str) -> str:
    """Return the text on one line, with each control character spelled out, as in `\\x1b`."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], LINE_BREAKS.sub(" ", text))
