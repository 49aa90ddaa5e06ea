"""Sets up `run --trial`: a recipe cut down to a few dozen rows, with a separate store and Dagster instance."""

import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import Timeout

from hs_assets.conversations.conversation import Conversation, DropStats, InvalidRow
from hs_assets.conversations.source import Source
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.recipe.data import DatasetSettings
from hs_assets.registry.warm_start import pin_warm_start
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.leases import lease
from hs_assets.store.locks import trial_lock
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.store.store import Store, home
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.tools.scratch import scratch_store, without_outside_effects
from hs_assets.training.trackers import require_trackers
from hs_assets.utils.errors import UserError

TOTAL_ROWS = 48
MIN_DATASET_ROWS = 12
MAX_SCANNED_ROWS = 10_000  # of a dataset, in the search for rows that give samples
CAPS = {
    "answers": {"max_tokens": 256, "samples": 1},
    "draft": {"epochs": 3},
    "evaluation": {"samples": 8, "max_tokens": 64},
}


@dataclass(frozen=True)
class Trial:
    """A small version of a recipe, on a scratch store."""

    pipeline: Pipeline
    home: Path  # for its Dagster instance


@contextmanager
def trial_of(real: Pipeline, name: str) -> Iterator[Trial]:
    """Yield a trial of the recipe, in a folder called `name`.

    Each trial starts afresh. Its files stay until the recipe's next trial, or until `gc --delete`.
    """
    require_trackers(real.recipe)  # the trial logs to none, but a real run would stop at a missing library
    try:
        lock = trial_lock(name).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is trying recipe '{real.recipe.name}'. Wait for it.") from None
    with lock, lease(real.store):
        trial_home = home() / paths.trial(name)
        # Another project that shares the store may try a recipe of the same name.
        path_in_store = paths.trial(f"{name}-{fingerprint(real.identity.project)[:8]}")
        real.store.delete(path_in_store)
        shutil.rmtree(trial_home, ignore_errors=True)
        # A store outside the home is tried where it is, so that the trial also tests the access to it.
        is_in_home = real.store.url("") == Store(home() / "store").url("")
        store = scratch_store(real.store, str(trial_home / "store") if is_in_home else real.store.url(path_in_store))
        small = _small_recipe(Pipeline(without_outside_effects(real.recipe), store))
        yield Trial(_with_real_start(Pipeline(small, store), real), trial_home)


def _with_real_start(trial: Pipeline, real: Pipeline) -> Pipeline:
    """Return the trial's pipeline, with a copy of the warm start that the real store holds for `draft.start`.

    Raises the UserError of a real run if the recipe has no such version, or if the draft does not fit.
    """
    recipe = trial.recipe
    name = recipe.draft.start
    if not name:
        return trial
    store = ReadOnlyStore(real.store.url(""))
    path = pin_warm_start(recipe, store, real.versions(), trial.target, recipe.draft, trial.needed_states.layers)
    if not path:  # no run has pinned this draft from outside, so the trial fetches it
        return trial
    folder = store.url(Artifact(store, path).folder())
    draft = recipe.draft.model_copy(update={"start": folder})
    warm = Pipeline(recipe.model_copy(update={"draft": draft}), trial.store)
    try:
        warm.start()
    except UserError as error:
        raise UserError(str(error).replace(folder, name)) from None
    return warm


def _small_recipe(pipeline: Pipeline) -> Recipe:
    """Return the recipe with few rows, short training and a short evaluation."""
    recipe = pipeline.recipe
    changes: dict[str, dict[str, Any]] = {}
    for section, caps in CAPS.items():
        settings = getattr(recipe, section)
        changes[section] = {key: min(getattr(settings, key) or cap, cap) for key, cap in caps.items()}
    changes["evaluation"] |= {"concurrency": [2], "draft_lengths": [recipe.draft.steps]}
    changes["release"] = {"min_length": 1.0}  # a trial's draft is expected to be poor
    sections = {section: getattr(recipe, section).model_copy(update=keys) for section, keys in changes.items()}

    rows = max(MIN_DATASET_ROWS, TOTAL_ROWS // len(recipe.datasets))
    tokenizer = None if recipe.answers.regenerate else ChatTokenizer.load(pipeline.target, pipeline.tokens)
    datasets = {source.label: _first_rows(source, rows, tokenizer) for source in pipeline.sources}
    return recipe.model_copy(update={"datasets": datasets, **sections})


def _first_rows(source: Source, wanted: int, tokenizer: ChatTokenizer | None) -> DatasetSettings:
    """Return the dataset's settings, limited to its first `wanted` usable rows and the bad rows between them."""
    source = replace(source, settings=source.settings.model_copy(update={"window": None}))  # it would read every file
    stats = DropStats()
    usable = 0
    with closing(source.conversations(stats)) as conversations:
        for conversation in islice(conversations, MAX_SCANNED_ROWS):
            if tokenizer is None or _gives_samples(tokenizer, conversation):
                usable += 1
            if usable == wanted:
                break
    if source.is_mostly_bad(stats):  # read it all, which raises if a real run would stop at the bad rows
        deque(source.conversations(DropStats()), maxlen=0)
    return source.settings.model_copy(update={"limit": stats.read, "max_dropped": 1.0, "skip_chunks": ()})


def _gives_samples(tokenizer: ChatTokenizer, conversation: Conversation) -> bool:
    try:
        return bool(tokenizer.samples(conversation))
    except InvalidRow:
        return False
