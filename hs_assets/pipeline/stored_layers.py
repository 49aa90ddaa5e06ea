"""Lets stored states that hold more layers serve a recipe that needs fewer, so that nothing is captured again."""

from collections.abc import Callable

from hs_assets.store import paths
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.specs import StateSpec
from hs_assets.store.store import Record, Store


class StoredLayers(Record):
    """The layers of the stored states from which a spec's states are read."""

    layers: list[int]


def pin_stored_layers(store: Store, needed: StateSpec, digests: Callable[[], set[str]]) -> StateSpec:
    """Return the spec under which the needed states are stored: their own, or one that has more layers.

    At first use, it takes the one that holds most of the chunks with these `digests`, and it keeps to that. The codecs
    encode each layer by itself, so the draft is the same either way.
    """
    # The records of all specs that differ only in their layers share this part of their names.
    family = f"layers_{fingerprint(needed.model_dump(exclude={'layers'}))}"
    path = paths.defaults(family, needed.fingerprint)
    pinned = store.read(path, StoredLayers)
    if not pinned:
        pinned = store.publish(path, StoredLayers(layers=_best_layers(store, needed, family, digests())))
    return needed.model_copy(update={"layers": pinned.layers})


def _best_layers(store: Store, needed: StateSpec, family: str, digests: set[str]) -> list[int]:
    """Return the layers under which most of the chunks are stored. Of equals, it takes the fewest."""

    def stored_chunks(layers: list[int]) -> int:
        folder = paths.chunk.folder("states", needed.model_copy(update={"layers": layers}).fingerprint)
        return len(digests.intersection(store.names(folder)))

    folder = paths.defaults.folder()
    names = [name for name in store.names(folder) if name.startswith(family) and name.endswith(".json")]
    records = [store.read(f"{folder}/{name}", StoredLayers) for name in names]
    wider = [record.layers for record in records if record and set(record.layers) > set(needed.layers)]
    return max([needed.layers, *sorted(wider, key=len)], key=stored_chunks)
