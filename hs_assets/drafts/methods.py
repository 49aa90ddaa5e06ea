"""The table of draft methods, and the folder that servers load."""

import json

import safetensors.torch
import torch

from hs_assets.drafts.eagle3 import Eagle3
from hs_assets.drafts.method import Draft
from hs_assets.drafts.vocabulary import vocabulary_of
from hs_assets.recipe import DraftSettings
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.tensors import write_tensors
from hs_assets.target.weights import TargetParts

METHODS: dict[str, type[Draft]] = {"eagle3": Eagle3}

WEIGHTS = "model.safetensors"


def save_draft(writer: Writer, draft: Draft, dtype: torch.dtype) -> None:
    config, tensors = draft.export()
    config["dtype"] = str(dtype).removeprefix("torch.")
    writer.write("config.json", json.dumps(config, indent=2).encode())
    write_tensors(writer, WEIGHTS, {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()})


def load_draft(artifact: Artifact, target: TargetParts, settings: DraftSettings, layers: list[int]) -> Draft:
    """The draft as a server would load it, rounding included."""
    tensors = safetensors.torch.load(artifact.read(WEIGHTS))
    draft = METHODS[settings.type](target, settings, layers, vocabulary_of(tensors, len(target.embedding)))
    draft.load_export(tensors)
    return draft
