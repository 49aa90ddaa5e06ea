"""Generates answers in transformers, one padded batch at a time. It needs no other package, and is the slowest."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from hs_assets.engines.generation import GenerationRequest, Reply
from hs_assets.target.model import load_model
from hs_assets.target.pin import Target
from hs_assets.utils.memory import free_memory

DEFAULT_CONCURRENCY = 16


@dataclass
class _Sequence:
    """A request, and the tokens generated for it so far."""

    request: GenerationRequest
    answer: list[int] = field(default_factory=list)

    @property
    def ids(self) -> list[int]:
        return self.request.prompt_ids + self.answer

    @property
    def room(self) -> int:
        return self.request.max_tokens - len(self.answer)

    @property
    def stopped(self) -> bool:
        return bool(self.answer) and self.answer[-1] in self.request.stop_ids

    @property
    def done(self) -> bool:
        return self.stopped or self.room <= 0


class TorchGenerationEngine:
    """A generation engine that answers all waiting requests in one call of `collect`."""

    def __init__(self, target: Target, dtype: str, concurrency: int | None = None) -> None:
        self._model = load_model(target, dtype)
        self._model.generation_config = GenerationConfig()  # the recipe says how to sample, not the model's files
        self._waiting: dict[int, _Sequence] = {}
        self._batch_limit = _longest_batched_length(self._model.config.get_text_config())
        self.concurrency = concurrency or DEFAULT_CONCURRENCY

    def submit(self, key: int, request: GenerationRequest) -> None:
        self._waiting[key] = _Sequence(request)

    def collect(self) -> list[tuple[int, Reply]]:
        rows = self._waiting
        self._waiting = {}
        if together := [row for row in rows.values() if len(row.ids) <= self._batch_limit]:
            self._extend(together)
        for row in rows.values():
            while not row.done:
                self._extend([row])
        return [(key, Reply(not row.stopped, row.answer)) for key, row in rows.items()]

    def _extend(self, rows: list[_Sequence]) -> None:
        """Generate until each row is done, or until the batch grows past the length that can be batched."""
        longest = max(len(row.ids) for row in rows)
        device = self._model.device
        first = rows[0].request
        ids = torch.tensor([[-1] * (longest - len(row.ids)) + row.ids for row in rows], device=device)
        limits = torch.tensor([longest + row.room for row in rows], device=device)
        max_length = int(limits.max())
        if longest <= self._batch_limit:
            max_length = int(min(max_length, self._batch_limit + 1))
        written = self._model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_length=max_length,
            eos_token_id=first.stop_ids,
            pad_token_id=0,
            logits_processor=LogitsProcessorList([_SeededSampler(rows)] if first.temperature else []),
            stopping_criteria=StoppingCriteriaList([lambda ids, scores, **_: ids.shape[1] >= limits]),
        )
        for row, padded in zip(rows, written[:, longest:].tolist(), strict=True):
            for token in padded:
                if not row.done:
                    row.answer.append(token)

    def close(self) -> None:
        del self._model
        free_memory()


def _longest_batched_length(config: Any) -> float:
    """Return the length past which transformers treats every row of a batch as long, so that each must run alone.

    Phi-3 changes its RoPE there and drops its cache, which only a new call to `generate` fills again.
    Llama 4 starts to scale its queries by their position, and counts the padding.
    """
    if getattr(config, "attn_temperature_tuning", False):
        return config.floor_scale - 1
    rope = getattr(config, "rope_parameters", None) or {}
    settings = rope if rope.get("rope_type") == "longrope" else vars(config)
    return settings.get("original_max_position_embeddings") or math.inf


class _SeededSampler:
    """Samples each row from its own seed, so that an answer does not depend on the rest of its batch."""

    def __init__(self, rows: list[_Sequence]) -> None:
        self._temperature = rows[0].request.temperature
        self._top_p = rows[0].request.top_p
        self._generators = [np.random.default_rng(row.request.seed) for row in rows]
        for generator, row in zip(self._generators, rows, strict=True):
            generator.random(len(row.answer))  # skip the draws that it has used

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        probabilities, tokens = (scores.float() / self._temperature).softmax(-1).sort(descending=True)
        cumulative = probabilities.cumsum(-1)
        in_nucleus = cumulative - probabilities < self._top_p
        nucleus = torch.where(in_nucleus, probabilities, 0).sum(-1, keepdim=True)
        draws = cumulative.new_tensor([[generator.random()] for generator in self._generators])
        ranks = torch.searchsorted(cumulative, draws * nucleus).clamp(max=scores.shape[1] - 1)
        return torch.full_like(scores, -torch.inf).scatter(1, tokens.gather(1, ranks), 0)
