"""Refuse rows with images, audio or video, since their text would make no sense alone."""

import re

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields

MEDIA = "image, audio or video"

KINDS = ("image", "img", "audio", "video")
ENDINGS = ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files", "_bytes", "_base64", "_data", "_0", "_1")
COLUMNS = {kind + ending for kind in KINDS for ending in ENDINGS} | {"pixel_values", "input_features", "speech"}
AUDIO_KEYS = {"array", "sampling_rate"}
EMPTY_CELLS = ("[]", "null", "none", "nan", "false", "0")  # how a CSV cell says that it holds nothing

# A placeholder opens a line, or is stuck to the end of one. `docker run <image>` is text, and so is HTML.
_TAG = r"(?:<(?:image|audio|video)(?:[_ ]?\d+)?>|<start_of_(?:image|audio)>|<img>(?=[^<]*</img>))"
PLACEHOLDER = re.compile(rf"^{_TAG}|(?<=[^\s=:/]){_TAG}$|<\|(?:image|audio|video|vision)\w*\|>", re.I | re.M)
TRACER_MARK = "@@@langfuseMedia:"
HTML = re.compile(r"</(?:image|audio|video)>", re.I)


def refuse_media_columns(fields: Fields) -> None:
    """Raise InvalidRow if a column holds media."""
    for name, value in fields.items():
        if name in COLUMNS:
            found = bool(value) and not (isinstance(value, str) and value[:9].strip().lower() in EMPTY_CELLS)
        else:  # the way `datasets` stores them, under any name
            item = value[0] if isinstance(value, list) else value
            found = isinstance(item, dict) and (isinstance(item.get("bytes"), bytes) or item.keys() >= AUDIO_KEYS)
        if found:
            raise InvalidRow(MEDIA, f"in '{name:.40}'")


def refuse_media_part(kind: str) -> None:
    """Raise InvalidRow if this type of content part is media."""
    if any(word in kind for word in (*KINDS, "inline")):
        raise InvalidRow(MEDIA, f"a part of type '{kind:.40}'")


def refuse_placeholders(text: str) -> None:
    """Raise InvalidRow if the text holds a placeholder for media, such as `<image>`."""
    if TRACER_MARK in text:
        raise InvalidRow(MEDIA, f"the placeholder {TRACER_MARK}")
    found = PLACEHOLDER.search(text) if "<" in text else None
    if found and not HTML.search(text):
        raise InvalidRow(MEDIA, f"the placeholder {found[0]:.40}")
