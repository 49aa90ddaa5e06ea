"""Keeps Python's garbage collector from walking the objects of torch, transformers and vLLM again and again.

Those libraries create millions of objects that live as long as the process, so one full collection takes most of a
second. Code that drops a model collects explicitly, with `free_memory`.
"""

import atexit
import gc
from functools import cache

YOUNG_COLLECTIONS_PER_FULL = 100  # Python's default is 10


@cache
def collect_less_often() -> None:
    """Make this process's full collections rarer, and leave out those at its exit."""
    youngest, middle, oldest = gc.get_threshold()
    gc.set_threshold(youngest, middle, max(oldest, YOUNG_COLLECTIONS_PER_FULL))
    atexit.register(gc.freeze)
