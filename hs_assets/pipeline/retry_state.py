"""What the sensor remembers about a recipe. It lies in the store, so that `status` needs no Dagster to show it."""

from pydantic import BaseModel, Field

from hs_assets.recipe import Recipe
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Record, Store


class FailureRecord(BaseModel):
    """Work that is still missing after runs that should have done it."""

    stage: str
    dataset: str | None = None
    partition: str | None = None
    reached: int = 0  # the step of a draft's latest checkpoint
    attempts: int = 0
    at: float = 0  # when the last one was noticed
    error: str = ""


class RetryState(Record):
    recipe: str  # the fingerprint of its settings
    since: float | None = None  # runs that ended before this have been counted
    counted: list[str] = Field(default=[])  # and so have these
    troubles: dict[str, FailureRecord] = Field(default={})
    listings: dict[str, tuple[str, float]] = Field(default={})  # each source's signature, and when it was first seen


def recipe_fingerprint(recipe: Recipe) -> str:
    return fingerprint(recipe.model_dump(mode="json", exclude={"file"}))


def retry_state_path(recipe: Recipe) -> str:
    return f"automation/{recipe.name}/ledger.json"


def read_retry_state(store: Store, recipe: Recipe) -> RetryState:
    """A recipe that was changed starts afresh: the change may be the mend."""
    ledger, current = store.read(retry_state_path(recipe), RetryState), recipe_fingerprint(recipe)
    return ledger if ledger and ledger.recipe == current else RetryState(recipe=current)


def given_up(ledger: RetryState, recipe: Recipe) -> list[FailureRecord]:
    return [trouble for trouble in ledger.troubles.values() if trouble.attempts >= recipe.automation.max_attempts]


def explain_failure(trouble: FailureRecord) -> str:
    text = f"Gave up on {trouble.stage}"
    if trouble.partition:
        text += f" of {'chunk' if trouble.dataset else 'version'} {trouble.partition}"
    if trouble.dataset:
        text += f" of dataset '{trouble.dataset}'"
    text += f" after {trouble.attempts} attempts: {trouble.error}\n"
    text += "To try again, change the recipe or launch it in the UI."
    if trouble.dataset and trouble.partition:
        text += f" To train without it, add {int(trouble.partition)} to datasets.{trouble.dataset}.skip_chunks."
    return text
