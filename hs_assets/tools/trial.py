"""A recipe in small, with a store and a Dagster instance of its own."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice

from filelock import FileLock, Timeout

from hs_assets.conversations.conversation import DropStats, InvalidRow
from hs_assets.conversations.source import Source
from hs_assets.defs.keys import recipe_name
from hs_assets.defs.local.instance import dagster_home
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.recipe.data import DatasetSettings
from hs_assets.registry.warm_start import VERSION
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.leases import lease
from hs_assets.store.store import home
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.errors import UserError

ROWS, FEWEST_ROWS = 48, 12  # in all, and of each dataset
MOST_TRIED = 10_000  # conversations of a dataset, in the search for some that give samples
MOST = {"answers": {"max_tokens": 256}, "draft": {"epochs": 3}, "evaluation": {"samples": 8, "max_tokens": 64}}


@contextmanager
def trial_of(real: Pipeline) -> Iterator[Pipeline]:
    """Yield the recipe in small. Each trial starts afresh, and its files stay until the next one or `gc --delete`."""
    place = f"trials/{recipe_name(real.recipe)}"
    shared_place = f"{place}-{fingerprint(real.identity.project)[:8]}"  # another project may try the same name
    try:
        lock = FileLock(dagster_home() / f"{recipe_name(real.recipe)}.trial.lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is trying recipe '{real.recipe.name}'. Wait for it.") from None
    # Asset bodies find the store through the environment. One that was moved is tried where it is.
    moved = {"HS_ASSETS_HOME": str(home() / place)}
    if store := os.environ.get("HS_ASSETS_STORE"):
        moved["HS_ASSETS_STORE"] = f"{store.rstrip('/')}/{shared_place}"
    before = {name: os.environ.get(name, "") for name in moved}
    with lock, lease(real.store):  # `gc` removes trials unless a run is at work
        real.store.delete(shared_place)
        shutil.rmtree(home() / place, ignore_errors=True)
        os.environ.update(moved)
        try:
            yield Pipeline(_in_small(Pipeline(real.recipe)))
        finally:
            os.environ.update(before)


def _in_small(whole: Pipeline) -> Recipe:
    recipe = whole.recipe
    rows = max(FEWEST_ROWS, ROWS // len(recipe.datasets))
    changes: dict[str, dict] = {
        name: {key: min(getattr(getattr(recipe, name), key) or most, most) for key, most in limits.items()}
        for name, limits in MOST.items()
    }
    changes["evaluation"] |= {"concurrency": [2], "draft_lengths": [recipe.draft.steps]}
    if VERSION.fullmatch(recipe.draft.start or ""):  # its store has no versions
        changes["draft"]["start"] = None
    changes["release"] = {"push": None, "min_length": 1.0}  # a trial's draft is poor on purpose
    sections = {name: getattr(recipe, name).model_copy(update=own) for name, own in changes.items()}
    sampler = None if recipe.answers.regenerate else ChatTokenizer.load(whole.target, whole.tokens)
    datasets = {source.label: _head(source, rows, sampler) for source in whole.sources}
    return recipe.model_copy(update={"datasets": datasets, **sections})


def _head(source: Source, rows: int, sampler: ChatTokenizer | None) -> DatasetSettings:
    """The dataset as far as its first so many usable rows, however many bad ones lie between them."""
    account = DropStats()
    with closing(source.conversations(account)) as conversations:
        for conversation in islice(conversations, MOST_TRIED):
            with suppress(InvalidRow):
                rows -= sampler is None or bool(sampler.samples(conversation))
            if not rows:
                break
    if source.is_mostly_bad(account):  # only the rest can tell whether a real run would stop
        for _ in source.conversations(DropStats()):
            pass
    return source.settings.model_copy(update={"limit": account.read, "max_dropped": 1.0, "skip_chunks": ()})
