"""Where a user asks for a file or a folder to be written."""

import os
import re
from pathlib import Path

from hs_assets.utils.errors import UserError

URL_START = re.compile(r"[a-z][a-z0-9+]+:/")  # a Path keeps one of the two slashes


def output_path(out: str | Path, name: str = "The output") -> Path:
    """Return the path with its `~` expanded. A URL is refused, since it would become a folder named `s3:`."""
    if out == "":  # an unset shell variable gives this, and Path("") is the working folder
        raise UserError(f"{name} cannot be empty. Give a path.")
    if URL_START.match(str(out)):
        raise UserError(f"{name} cannot be a URL. Give a path on this machine.")
    path = os.path.expanduser(out)
    if path.startswith("~"):
        raise UserError(f"{out} starts with a home folder that does not exist. Give the whole path.")
    return Path(path)


def output_file(out: str, default_name: str) -> Path:
    """Return the file that `out` names. If it is a folder, or ends in a slash, that is `default_name` in it."""
    path = output_path(out)
    return path / default_name if out.endswith("/") or os.path.isdir(path) else path
