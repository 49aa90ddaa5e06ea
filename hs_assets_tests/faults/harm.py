"""Harm to a file that lies in the store."""

from hs_assets.store.store import COPIED, COPIES

FLIP, DELETE = "flipped bit", "deleted file"


def can_be_harmed(store, path):
    """Whether the file is there, and is not the last sound copy of a record."""
    try:
        data = store.fs.cat_file(store.url(path))
        if not path.startswith((*COPIED, COPIES)):
            return True
        twin = path.removeprefix(COPIES) if path.startswith(COPIES) else COPIES + path
        return store.fs.cat_file(store.url(twin)) == data
    except FileNotFoundError:
        return False


def harm_file(store, path, kind, random):
    url = store.url(path)
    if kind == DELETE:
        store.fs.rm_file(url)
        return
    data = bytearray(store.fs.cat_file(url))
    data[random.randrange(len(data))] ^= 1 << random.randrange(8)
    store.fs.pipe_file(url, bytes(data))
