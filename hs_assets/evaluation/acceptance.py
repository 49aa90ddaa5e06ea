"""The one scorer: what the trainer's forward pass says that a draft gets accepted on the target's answers."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig

from hs_assets.drafts.base import Draft, Proposals
from hs_assets.drafts.checkpoint_io import load_draft
from hs_assets.drafts.files import CONFIG, files_in
from hs_assets.engines.capture import CaptureEngine
from hs_assets.evaluation.generations import Generation, capture_generations, offload
from hs_assets.evaluation.statistics import acceptance_length, clearly_better, disagreement, predicted_counts
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import default_device

USUAL_THETAS = (1e4, 5e5, 1e6)
PROBED_GENERATIONS = 64


class Predictor:
    """Scores drafts on the target's answers.

    It captures the hidden states of `layers` once, into `folder`. The engine is not needed after that.
    """

    def __init__(
        self, generations: list[Generation], engine: CaptureEngine, layers: list[int], folder: str, dtype: torch.dtype
    ) -> None:
        self._generations = generations
        self.layers = layers
        self._dtype = dtype
        batches = capture_generations(generations, engine, engine.batch_tokens)
        self._batches = [(group, offload(batch, folder, dtype)) for group, batch in batches]

    @torch.no_grad()
    def accepted_lengths(self, draft: Draft, count: int | None = None) -> list[np.ndarray]:
        """Return, for each token of the first `count` answers, how many are accepted of a draft made after it."""
        draft = draft.to(default_device(), self._dtype)
        lengths = [np.zeros(len(generation.answer), np.int64) for generation in self._generations]
        for group, load in self._batches:
            if count is not None and group[0] >= count:
                continue
            batch = load()
            if draft.layers != self.layers:
                batch = replace(batch, states=batch.states[:, [*map(self.layers.index, draft.layers), -1]])
            accepted = accepted_lengths(draft.propose(batch), np.roll(batch.input_ids, -1)).clip(0)
            for number, sample in zip(group, np.split(accepted, np.cumsum(batch.lengths)[:-1]), strict=True):
                lengths[number] = sample[len(self._generations[number].prompt) :]
        return lengths[:count]

    def acceptance_counts(self, draft: Draft, count: int | None = None) -> np.ndarray:
        """Return the acceptance counts of each of the first `count` answers."""
        return np.array([predicted_counts(lengths, draft.steps) for lengths in self.accepted_lengths(draft, count)])


def accepted_lengths(proposals: Proposals, labels: np.ndarray) -> np.ndarray:
    """Return [tokens]: how many are accepted of the draft made after each, or -1. `labels[t]` is the token after t."""
    correct = (proposals.tokens.cpu().numpy() == labels[proposals.label_rows]) & proposals.valid
    started = proposals.valid[:, 0]
    lengths = np.full(len(labels), -1)
    lengths[proposals.label_rows[started, 0]] = np.logical_and.accumulate(correct[started], 1).sum(1)
    return lengths


def rope_fault(
    predictor: Predictor, folder: Path, target: TargetParts, predicted: np.ndarray, served: np.ndarray | None
) -> str | None:
    """Return what is wrong with the draft's RoPE setting, if another usual one explains the counts better.

    A wrong setting in the config misleads vLLM and the prediction alike, so it shows only in that another one scores
    higher. Give `served` if it disagrees with the prediction.
    """
    config = json.loads((folder / CONFIG).read_bytes())
    layer = config.get("transformer_layer_config", config)
    stated = LlamaConfig(**{key: value for key, value in layer.items() if key.startswith("rope_")}).rope_parameters
    predicted = predicted[:PROBED_GENERATIONS]
    tried = []
    with TemporaryDirectory() as copy:
        for name in files_in(str(folder))[1:]:
            Path(copy, name).symlink_to(folder.absolute() / name)
        for rope in _other_ropes(dict(stated or {}), target.config):
            layer.update(rope_parameters=rope, rope_theta=rope["rope_theta"], rope_scaling=None)
            Path(copy, CONFIG).write_text(json.dumps(config))
            draft = load_draft(copy, target)
            draft.steps = predicted.shape[1] - 1
            tried.append((rope, predictor.acceptance_counts(draft, len(predicted))))
    rope, best = max(tried, key=lambda pair: float(acceptance_length(pair[1])))
    if clearly_better(best, predicted):
        return (
            f"The draft's RoPE setting looks wrong: its {CONFIG} says {stated}, which yields an acceptance length "
            f"of {acceptance_length(predicted):.2f}, but its weights yield {acceptance_length(best):.2f} with {rope}. "
            "Write the setting that it was trained with."
        )
    if served is not None:
        served = served[: len(predicted)]
        rope, nearest = min(tried, key=lambda pair: np.abs(pair[1] - served).sum())
        if not disagreement(served, nearest, exact=True) and disagreement(served, predicted, exact=True):
            return f"vLLM acts as if the draft's RoPE setting were {rope}, but the trainer reads {stated}."
    return None


def _other_ropes(stated: dict[str, Any], target: Any) -> list[dict[str, Any]]:
    """Return the RoPE settings to try in place of the stated one: the usual bases, and the target's."""
    of_target = getattr(target, "rope_parameters", None) or {}
    thetas = {*USUAL_THETAS, *(float(rope["rope_theta"]) for rope in (of_target, stated) if "rope_theta" in rope)}
    ropes = [{"rope_type": "default", "rope_theta": theta} for theta in sorted(thetas)]
    if of_target.get("rope_type") == "llama3":
        ropes.append(of_target)
    return [rope for rope in ropes if rope != stated]
