"""Answers from transformers, a padded batch at a time. It needs nothing else, and is the slowest."""

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from hs_assets.answers.backend import Reply, Request
from hs_assets.states.memory import free_memory
from hs_assets.target.model import load_model
from hs_assets.target.pin import Target


class TorchBackend:
    def __init__(self, target: Target, dtype: str, width: int | None = None) -> None:
        self._model = load_model(target, dtype)
        self._model.generation_config = GenerationConfig()  # the recipe says how to sample, not the model's files
        self._waiting: dict[int, Request] = {}
        self.width = width or 16

    def submit(self, key: int, request: Request) -> None:
        self._waiting[key] = request

    def collect(self) -> list[tuple[int, Reply]]:
        batch, self._waiting = self._waiting, {}
        requests = list(batch.values())
        longest, device = max(len(request.prompt_ids) for request in requests), self._model.device
        ids = torch.tensor([[-1] * (longest - len(r.prompt_ids)) + r.prompt_ids for r in requests], device=device)
        limits = torch.tensor([longest + request.max_tokens for request in requests], device=device)
        written = self._model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_length=int(limits.max()),
            eos_token_id=requests[0].stop_ids,
            pad_token_id=0,
            logits_processor=LogitsProcessorList([_Draw(requests)] if requests[0].temperature else []),
            stopping_criteria=StoppingCriteriaList([lambda ids, scores, **_: ids.shape[1] >= limits]),
        )
        return list(zip(batch, map(_reply, requests, written[:, longest:].tolist()), strict=True))

    def close(self) -> None:
        del self._model
        free_memory()


class _Draw:
    """Samples each row from its own seed, so that an answer does not depend on the rest of its batch."""

    def __init__(self, requests: list[Request]) -> None:
        self._temperature, self._top_p = requests[0].temperature, requests[0].top_p
        self._generators = [np.random.default_rng(request.seed) for request in requests]

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        chances, tokens = (scores.float() / self._temperature).softmax(-1).sort(descending=True)
        totals = chances.cumsum(-1)
        nucleus = (chances * (totals - chances < self._top_p)).sum(-1, keepdim=True)
        draws = totals.new_tensor([[generator.random()] for generator in self._generators])
        places = torch.searchsorted(totals, draws * nucleus).clamp(max=scores.shape[1] - 1)
        return torch.full_like(scores, -torch.inf).scatter(1, tokens.gather(1, places), 0)


def _reply(request: Request, padded: list[int]) -> Reply:
    ids = padded[: request.max_tokens]
    end = next((place + 1 for place, token in enumerate(ids) if token in request.stop_ids), None)
    return Reply(end is None, ids[:end])
