"""What the trainer's forward pass says that a draft gets accepted on given generations."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig

from hs_assets.drafts.method import Draft
from hs_assets.drafts.methods import CONFIG, WEIGHTS, load_draft
from hs_assets.evaluation.counts import clearly_better, disagreement, mean_length, predicted_tally
from hs_assets.hardware import default_device
from hs_assets.states.engine import Engine, states_of
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.training.corpus import pack

USUAL_THETAS = (1e4, 5e5, 1e6)
PROBED_GENERATIONS = 64


@dataclass(frozen=True)
class Generation:
    prompt: list[int]
    answer: list[int]


class Predictor:
    """Keeps the target's states on disk, so that the target and a draft need never share the device."""

    def __init__(self, generations: list[Generation], engine: Engine, folder: Path, dtype: torch.dtype) -> None:
        self._generations, self._folder, self._dtype = generations, folder, dtype
        self._ids = [np.array(one.prompt + one.answer, np.int32) for one in generations]
        self._lengths = np.array([len(ids) for ids in self._ids])
        self._groups = pack(np.arange(len(generations)), self._lengths, engine.batch_tokens)
        for group in self._groups:
            states = states_of(engine, [self._ids[number] for number in group])
            save_file({"states": states.cpu().contiguous()}, folder / f"{group[0]}.safetensors")

    @torch.no_grad()
    def tallies(self, draft: Draft, count: int | None = None) -> np.ndarray:
        """For the first `count` generations."""
        draft, tallies = draft.to(default_device(), self._dtype), {}
        for group, batch in self._batches(count):
            proposals = draft.propose(batch)
            right = (proposals.tokens.cpu().numpy() == batch.input_ids[proposals.judges + 1]) & proposals.valid
            started, runs = proposals.valid[:, 0], np.zeros(len(batch.input_ids), np.int64)
            runs[proposals.judges[started, 0]] = np.logical_and.accumulate(right[started], 1).sum(1)
            for number, own in zip(group, np.split(runs, np.cumsum(batch.lengths)[:-1]), strict=True):
                tallies[number] = predicted_tally(own[len(self._generations[number].prompt) :], draft.steps)
        return np.array([tallies[number] for number in sorted(tallies)[:count]])

    def _batches(self, count: int | None) -> Iterator[tuple[np.ndarray, Batch]]:
        for group in (group for group in self._groups if count is None or group[0] < count):
            states = load_file(self._folder / f"{group[0]}.safetensors")["states"].to(default_device(), self._dtype)
            ids = np.concatenate([self._ids[number] for number in group])
            mask = np.concatenate([np.arange(self._lengths[n]) >= len(self._generations[n].prompt) for n in group])
            yield group, Batch(self._lengths[group], ids, mask, states)


def rope_fault(
    predictor: Predictor, folder: Path, target: TargetParts, predicted: np.ndarray, served: np.ndarray | None
) -> str | None:
    """Try the draft with other usual RoPE settings. Give `served` if it disagrees with the prediction.

    A wrong setting in the config misleads vLLM and the prediction alike. It shows in that another one fits better.
    """
    config = json.loads((folder / CONFIG).read_bytes())
    layer = config.get("transformer_layer_config", config)
    stated = LlamaConfig(**{key: value for key, value in layer.items() if key.startswith("rope_")}).rope_parameters
    predicted, tried = predicted[:PROBED_GENERATIONS], []
    with TemporaryDirectory() as copy:
        Path(copy, WEIGHTS).symlink_to(folder / WEIGHTS)
        for rope in _other_ropes(dict(stated or {}), target.config):
            layer.update(rope_parameters=rope, rope_theta=rope["rope_theta"], rope_scaling=None)
            Path(copy, CONFIG).write_text(json.dumps(config))
            draft = load_draft(copy, target)
            draft.steps = predicted.shape[1] - 1
            tried.append((rope, predictor.tallies(draft, len(predicted))))
    rope, best = max(tried, key=lambda pair: float(mean_length(pair[1])))
    if clearly_better(best, predicted):
        return (
            f"The draft's RoPE setting looks wrong: its {CONFIG} says {stated}, which yields "
            f"{mean_length(predicted):.2f} tokens a step, but its weights yield {mean_length(best):.2f} with {rope}. "
            "Write the setting that it was trained with."
        )
    if served is not None:
        served = served[: len(predicted)]
        rope, nearest = min(tried, key=lambda pair: np.abs(pair[1] - served).sum())
        if not disagreement(served, nearest, exact=True) and disagreement(served, predicted, exact=True):
            return f"vLLM acts as if the draft's RoPE setting were {rope}, but the trainer reads {stated}."
    return None


def _other_ropes(stated: dict[str, Any], target: Any) -> list[dict[str, Any]]:
    own = getattr(target, "rope_parameters", None) or {}
    thetas = {*USUAL_THETAS, *(float(rope["rope_theta"]) for rope in (own, stated) if "rope_theta" in rope)}
    ropes = [{"rope_type": "default", "rope_theta": theta} for theta in sorted(thetas)]
    return [rope for rope in [*ropes, *([own] if own.get("rope_type") == "llama3" else [])] if rope != stated]
