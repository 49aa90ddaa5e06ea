"""Damages a file in the store."""

import os

from hs_assets.store.paths import COPIED, COPIES

FLIP, DELETE = "flipped bit", "deleted file"


def can_be_harmed(store, path):
    """Return whether the file is there, and is not the last sound copy of a record."""
    try:
        data = store.fs.cat_file(store.url(path))
        if not path.startswith((*COPIED, COPIES)):
            return True
        twin = path.removeprefix(COPIES) if path.startswith(COPIES) else COPIES + path
        return store.fs.cat_file(store.url(twin)) == data
    except FileNotFoundError:
        return False


def published_name(store, path):
    """Return the name under which a temporary file was published, or else the path itself.

    A writer that is killed after it links a file into place leaves both names, so a flipped bit damages both.
    """
    if not (store.is_local and path.endswith(".tmp")):
        return path
    published = path.rsplit(".", 2)[0]
    try:
        return published if os.path.samefile(store.url(path), store.url(published)) else path
    except FileNotFoundError:
        return path


def harm_file(store, path, kind, random):
    url = store.url(path)
    if kind == DELETE:
        store.fs.rm_file(url)
        return
    data = bytearray(store.fs.cat_file(url))
    data[random.randrange(len(data))] ^= 1 << random.randrange(8)
    store.fs.pipe_file(url, bytes(data))
