"""For tests that show that a folder is not written to."""

import stat
from contextlib import contextmanager

from hs_assets_tests.support.stores import contents


@contextmanager
def read_only(folder):
    """Take away the permission to write. Root writes regardless, so the bytes and times are compared afterwards."""
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    before, times = contents(folder), _times(folder)
    for path, mode in modes.items():
        path.chmod(mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))
    try:
        yield
    finally:
        for path in filter(lambda path: path.exists(), modes):
            path.chmod(modes[path])
    written = {name for name, _ in contents(folder).items() ^ before.items()}
    assert not written, f"these files changed: {sorted(written)}"
    touched = {str(path) for path, _ in _times(folder).items() ^ times.items()}
    assert not touched, f"these were written to, or held a file for a while: {sorted(touched)}"


def _times(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
