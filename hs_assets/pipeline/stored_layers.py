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
    path = paths.defaults(_family(needed), needed.fingerprint)
    pinned = store.read(path, StoredLayers)
    if not pinned:
        pinned = store.publish(path, StoredLayers(layers=_best_layers(store, needed, digests())))
    return needed.model_copy(update={"layers": pinned.layers})


def holds_states(store: Store, needed: StateSpec) -> bool:
    """Return whether the store has any chunk of these states, with their own layers or with more."""
    return any(_stored_chunks(store, needed, layers) for layers in _usable_layers(store, needed))


def _best_layers(store: Store, needed: StateSpec, digests: set[str]) -> list[int]:
    """Return the layers under which most of the chunks are stored. Of equals, it takes the fewest."""
    return max(_usable_layers(store, needed), key=lambda layers: len(digests & _stored_chunks(store, needed, layers)))


def _usable_layers(store: Store, needed: StateSpec) -> list[list[int]]:
    """Return the needed layers, and then each pinned list that includes them, the shortest first."""
    folder = paths.defaults.folder()
    family = _family(needed)
    names = [name for name in store.names(folder) if name.startswith(family) and name.endswith(".json")]
    records = [store.read(f"{folder}/{name}", StoredLayers) for name in names]
    wider = [record.layers for record in records if record and set(record.layers) > set(needed.layers)]
    return [needed.layers, *sorted(wider, key=len)]


def _stored_chunks(store: Store, needed: StateSpec, layers: list[int]) -> set[str]:
    return set(store.names(paths.chunk.folder("states", needed.model_copy(update={"layers": layers}).fingerprint)))


def _family(spec: StateSpec) -> str:
    """Return the name prefix of the records of all specs that differ from this one only in their layers."""
    return f"layers_{fingerprint(spec.model_dump(exclude={'layers'}))}"
