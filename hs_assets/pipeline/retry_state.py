"""What the sensor remembers about a recipe's failures. It is kept in the store, so `status` needs no Dagster."""

from pydantic import BaseModel, Field

from hs_assets.recipe import Recipe
from hs_assets.store import paths
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Record, Store


class FailureRecord(BaseModel):
    """Work that is still missing after the runs that should have done it."""

    stage: str
    dataset: str | None = None
    partition: str | None = None
    reached: int = 0  # the step of a draft's latest checkpoint
    attempts: int = 0
    at: float = 0  # when the last failed attempt was noticed
    error: str = ""


class RetryState(Record):
    """A recipe's failed work, and which runs have been counted towards it."""

    recipe: str  # the fingerprint of the recipe's settings
    since: float | None = None  # all the runs that ended before this time have been counted
    counted: list[str] = Field(default=[])  # the ids of the later runs that have been counted
    troubles: dict[str, FailureRecord] = Field(default={})  # by the sensor's key for the work
    listings: dict[str, tuple[str, float]] = Field(default={})  # each source's signature, and when it was first seen


def recipe_fingerprint(recipe: Recipe) -> str:
    """Return a fingerprint of all the recipe's settings."""
    return fingerprint(recipe.model_dump(mode="json", exclude={"file"}))


def retry_state_path(recipe: Recipe) -> str:
    return paths.retry_state(recipe.name)


def read_retry_state(store: Store, recipe: Recipe) -> RetryState:
    """Return the recipe's retry state. An edited recipe gets an empty one, since the edit may be the fix."""
    stored = store.read(retry_state_path(recipe), RetryState)
    current = recipe_fingerprint(recipe)
    return stored if stored and stored.recipe == current else RetryState(recipe=current)


def given_up(state: RetryState, recipe: Recipe) -> list[FailureRecord]:
    """Return the failures that have used up all their attempts."""
    return [failure for failure in state.troubles.values() if failure.attempts >= recipe.automation.max_attempts]


def explain_failure(failure: FailureRecord) -> str:
    """Return a message that says which work was given up, why, and what the user can do."""
    text = f"Gave up on {failure.stage}"
    if failure.partition:
        text += f" of {'chunk' if failure.dataset else 'version'} {failure.partition}"
    if failure.dataset:
        text += f" of dataset '{failure.dataset}'"
    text += f" after {failure.attempts} attempts: {failure.error}\n"
    text += "To try again, change the recipe or launch it in the UI."
    if failure.dataset and failure.partition:
        text += f" To train without it, add {int(failure.partition)} to datasets.{failure.dataset}.skip_chunks."
    return text
