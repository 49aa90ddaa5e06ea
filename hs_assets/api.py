"""The public Python API. docs/api.md shows its use. Importing it loads none of torch, Dagster and pandas."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from hs_assets.pipeline.drafts import evaluation_of
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.registry.tables import version_table
from hs_assets.release.delivery import deliver, open_releases
from hs_assets.release.gate import released_folder
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.tools.stored_states import require_states
from hs_assets.utils.errors import UserError
from hs_assets.utils.output import output_path

if TYPE_CHECKING:
    import dagster as dg
    import pandas as pd
    import torch

__all__ = ["Released", "Sample", "Samples", "UserError", "definitions", "history", "released"]


@dataclass(frozen=True)
class Sample:
    """One sequence with the target's hidden states. Nothing is shifted: row t of each tensor belongs to token t."""

    input_ids: "torch.Tensor"  # [tokens], int64
    loss_mask: "torch.Tensor"  # [tokens], true where the target would have generated the token
    layer_states: "torch.Tensor"  # [tokens, layers, hidden], the auxiliary hidden states
    last_state: "torch.Tensor"  # [tokens, hidden], the final hidden state, after the final norm


class Samples:
    """One split of a recipe's stored states, as a map-style dataset. Each read is checked against its checksum."""

    def __init__(
        self,
        recipe: str | Path,
        split: Literal["training", "validation"] = "training",
        dtype: "torch.dtype | None" = None,
    ) -> None:
        import torch

        from hs_assets.training.dataset import DraftDataset

        if split not in ("training", "validation"):
            raise UserError(f"The split cannot be {split!r}. Choose 'training' or 'validation'.")
        pipeline = Pipeline(load_recipe(recipe), ReadOnlyStore())
        require_states(pipeline)
        self._dataset = DraftDataset(pipeline.store, pipeline.inputs())
        self._indices = self._dataset.training if split == "training" else self._dataset.validation
        self._dtype = dtype or torch.bfloat16
        self.layers: list[int] = pipeline.needed_states.layers
        self.lengths: np.ndarray = self._dataset.lengths[self._indices]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Sample:
        import torch

        [batch] = self._dataset.read([self._indices[[index]]], torch.device("cpu"), self._dtype)
        return Sample(
            input_ids=torch.tensor(batch.input_ids, dtype=torch.int64),
            loss_mask=torch.tensor(batch.loss_mask),
            layer_states=batch.states[:, :-1],
            last_state=batch.states[:, -1],
        )


@dataclass(frozen=True)
class Released:
    """A recipe's released draft."""

    version: str  # such as "v0003"
    path: str  # of its folder. Without `out`, that is a URL if the store is a bucket
    method: str  # the recipe's `draft.type`


def released(recipe: str | Path, out: str | Path | None = None) -> Released:
    """Return the released draft of a recipe, given its file or its name. With `out`, copy it to that folder first."""
    releases = open_releases(recipe, warnings.warn)
    version = releases.require_released()
    if out is None:
        path = released_folder(releases)
    else:
        path = str(output_path(out).absolute())
        deliver(releases, Path(path))
    return Released(version.name, path, version.inputs.settings.type)


def history(recipe: str | Path) -> "pd.DataFrame":
    """Return a recipe's versions, oldest first, with the gate's decision and the metrics of each."""
    pipeline = Pipeline(load_recipe(recipe), ReadOnlyStore())
    return version_table(pipeline.releases(), lambda spec: evaluation_of(pipeline, spec)[1])


def definitions(recipes: str | Path) -> "dg.Definitions":
    """Return the assets, jobs, schedules and sensors for a folder of recipes, to pass to `Definitions.merge`.

    It leaves out the two things that would act on the other project's runs: the default executor and the `reap` sensor.
    """
    import dagster as dg

    from hs_assets.defs.recipes import definitions_for

    if not Path(recipes).is_dir():
        raise UserError(f"There is no folder {Path(recipes).absolute()}. Give the folder that holds your recipes.")
    ours = definitions_for(Path(recipes))
    return dg.Definitions(
        assets=ours.assets,
        asset_checks=ours.asset_checks,
        jobs=ours.jobs,
        schedules=ours.schedules,
        sensors=[sensor for sensor in ours.sensors or () if sensor.name != "reap"],
        resources=ours.resources,
    )
