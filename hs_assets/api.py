"""What other programs may rely on. docs/api.md shows its use. Importing it loads neither torch nor Dagster."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.utils.errors import UserError

if TYPE_CHECKING:
    import dagster as dg
    import torch

__all__ = ["Sample", "Samples", "UserError", "definitions"]


@dataclass(frozen=True)
class Sample:
    """Nothing is shifted: row t of each tensor belongs to token t."""

    input_ids: "torch.Tensor"  # [tokens], int64
    loss_mask: "torch.Tensor"  # [tokens], true where the target would have generated the token
    layer_states: "torch.Tensor"  # [tokens, layers, hidden]
    last_state: "torch.Tensor"  # [tokens, hidden], after the final norm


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
        self._corpus = DraftDataset(pipeline.store, pipeline.inputs())
        self._numbers, self._dtype = getattr(self._corpus, split), dtype or torch.bfloat16
        self.layers: list[int] = pipeline.states.layers
        self.lengths: np.ndarray = self._corpus.lengths[self._numbers]

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Sample:
        import torch

        [batch] = self._corpus.read([self._numbers[[index]]], torch.device("cpu"), self._dtype)
        ids, mask = torch.tensor(batch.input_ids, dtype=torch.int64), torch.tensor(batch.loss_mask)
        return Sample(ids, mask, batch.states[:, :-1], batch.states[:, -1])


def definitions(recipes: str | Path) -> "dg.Definitions":
    """The assets, schedules and sensor for a folder of recipes, to give to `Definitions.merge`.

    It leaves out the two things that would act on the other project's runs: the default executor and the reaper.
    """
    import dagster as dg

    from hs_assets.defs.recipes import definitions_for

    if not Path(recipes).is_dir():
        raise UserError(f"There is no folder {Path(recipes).absolute()}. Give the folder that holds your recipes.")
    own = definitions_for(Path(recipes))
    sensors = [sensor for sensor in own.sensors or () if sensor.name != "reap"]
    return dg.Definitions(own.assets, own.schedules, sensors, own.jobs, own.resources, asset_checks=own.asset_checks)


def require_states(pipeline: Pipeline) -> None:
    recipe = pipeline.recipe
    if not recipe.states.keep:
        raise UserError(f"{recipe.file} stores no states. Remove `keep: false`, and run it with --until states.")
    for source in pipeline.sources:
        chunks = pipeline.chunks(source)
        if not chunks or not all(pipeline.artifact("states", chunk.digest).committed() for chunk in chunks):
            raise UserError(
                f"The states are not all in {pipeline.store.url('')} yet. "
                f"First run: hs-assets run {recipe.file} --until states"
            )
