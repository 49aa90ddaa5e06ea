"""Isolates `run --trial` and `plan`, which run a recipe's real stages on a few rows, from the real recipe."""

from hs_assets.recipe import Recipe
from hs_assets.recipe.metrics import MetricSettings
from hs_assets.recipe.monitor import MonitorSettings
from hs_assets.store import paths
from hs_assets.store.store import Store

PINS = (paths.target_pin, paths.defaults)


def scratch_store(real: Store, url: str) -> Store:
    """Return a store at `url` that starts with the real store's pins, and holds nothing else.

    A pipeline on it uses the same target revision and defaults as a real run, and does not hash the weights again.
    The caller must hold a lease on the real store, or `gc` may delete the scratch store while it is in use.
    """
    scratch = Store(url)

    def copy(path: str) -> None:
        with real.open(path) as original, scratch.create(path) as copied:
            copied.write(original.read())

    for pin in PINS:
        files = real.files(pin.folder()) | real.files(paths.COPIES + pin.folder())
        real.each(copy, [path for path in files if pin.matches(path.removeprefix(paths.COPIES))])
    return scratch


def without_outside_effects(recipe: Recipe) -> Recipe:
    """Return the recipe with no push to the hub, no webhook, no experiment tracker and no monitor."""
    release = recipe.release.model_copy(update={"push": None, "webhook": None})
    return recipe.model_copy(update={"release": release, "metrics": MetricSettings(), "monitor": MonitorSettings()})
