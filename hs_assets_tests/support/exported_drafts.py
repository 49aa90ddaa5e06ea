"""A new draft for a saved target, exported as a run exports it, with its serving lines."""

from dataclasses import replace

import torch

from hs_assets.drafts.checkpoint_io import new_draft, save_draft
from hs_assets.recipe import Recipe
from hs_assets.recipe.draft import DraftSettings
from hs_assets.recipe.methods import METHODS
from hs_assets.registry.serving_lines import serving_lines
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Store
from hs_assets.target.weights import read_parts
from hs_assets_tests.support.drafts import make_batch
from hs_assets_tests.support.families import pinned
from hs_assets_tests.support.tiny import VOCABULARY


class Exported:
    def __init__(self, target_folder, scratch, layers=(1, 3, 4), model_type=None, **keys):
        """Every weight is disturbed, so that none can be passed over unseen. `model_type` replaces the target's."""
        store, settings, self._scratch = Store(scratch / "store"), DraftSettings(**keys), scratch
        self.target = pinned(target_folder, store)
        parts = read_parts(self.target)
        parts.config.model_type = model_type or parts.config.model_type
        size = settings.vocab_size or (VOCABULARY if METHODS[settings.type].full_vocabulary else 128)
        torch.manual_seed(0)
        self.draft = new_draft(parts, settings, list(layers), torch.randperm(VOCABULARY)[:size].sort().values)
        sample = make_batch()
        self.draft.calibrate(replace(sample, states=sample.states[:, : len(layers) + 1]), warm=False)
        for parameter in self.draft.parameters():
            parameter.data += (0.3 if parameter.dim() == 1 else 0.05) * torch.randn_like(parameter)
        with Writer(artifact := Artifact(store, "draft")) as writer:
            save_draft(writer, self.draft, parts, torch.float32)
            writer.commit()
        self.folder = store.url(artifact.folder())

    def lines(self, length=None, served_from=None, **sections):
        document = {"target": {"model": self.target.model}, "datasets": {"main": {"path": "rows.jsonl"}}, **sections}
        recipe, draft = Recipe(file=self._scratch / "demo.yaml", **document), self.draft
        return serving_lines(recipe, self.target, draft.method, self.folder, length or draft.steps, None, served_from)
