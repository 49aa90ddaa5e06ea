"""Starts vLLM with float8 weights and a float8 cache, and checks that the target still predicts as it should.

Some targets do not: one whose keys have large biases writes nonsense from a float8 cache.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoTokenizer, GenerationConfig

from hs_assets.engines.base import EngineSetup
from hs_assets.engines.vllm.arguments import CannotStart
from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.engines.vllm.runtime import stop_vllm
from hs_assets.target.model import load_model
from hs_assets.utils.errors import first_line
from hs_assets.utils.progress import Progress

FLOAT8_ARGUMENTS: dict[str, Any] = {"quantization": "fp8_per_channel", "kv_cache_dtype": "fp8"}
MAX_DISTANCE = 0.1  # the mean total variation distance between the two distributions of the next token
OPENING = "Here is"
TEXTS = 8
TEXT_TOKENS = 48
COMPARED_TOKENS = 20  # the engine's likeliest at a position, beside the one that was written. All others count as one


@dataclass(frozen=True)
class Samples:
    """Texts that the target wrote in its own precision."""

    ids: list[list[int]]  # each with its opening
    probabilities: Tensor  # [texts, written tokens, vocabulary]: the distributions that those tokens were drawn from


def start_in_float8(setup: EngineSetup, start: Callable[[Mapping[str, Any]], Any], progress: Progress) -> Any | None:
    """Return the `vllm.LLM` that `start` makes with the float8 arguments, or None if it fails to start or the check."""
    samples = exact_samples(setup)
    with ExitStack() as unless_accepted:
        try:
            llm = start(FLOAT8_ARGUMENTS)
            unless_accepted.callback(stop_vllm, llm)
            distance = distance_from(samples, llm)
        except Exception as error:  # a device without the kernels may raise any type, and only at the first step
            reason = error.reason if isinstance(error, CannotStart) else first_line(error)
            progress.say(f"Answering in the target's own precision, because vLLM cannot run it in float8: {reason}")
            return None
        finding = f"moves {distance:.1%} of the next token's probability (bound {MAX_DISTANCE:.0%})"
        if not distance <= MAX_DISTANCE:  # which is also true of NaN
            progress.say(f"Answering in the target's own precision, because float8 {finding}")
            return None
        progress.say(f"Answering in float8, which {finding}")
        unless_accepted.pop_all()
        return llm


@torch.no_grad()
def exact_samples(setup: EngineSetup) -> Samples:
    """Return texts that transformers samples from the target, the same ones each time."""
    model = load_model(setup.target, setup.dtype)
    model.generation_config = GenerationConfig()  # so that no text ends early
    opening = setup.target.load(AutoTokenizer)(OPENING, return_tensors="pt").input_ids.to(model.device)
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans each length
    torch.manual_seed(0)
    with sdpa_kernel(backends):
        written = model.generate(
            opening.repeat(TEXTS, 1),
            attention_mask=torch.ones_like(opening).repeat(TEXTS, 1),
            do_sample=True,
            temperature=0.7,
            max_new_tokens=min(TEXT_TOKENS, setup.max_length - opening.shape[1] - 1),
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
    return Samples(written.sequences.tolist(), torch.stack(written.logits, 1).float().softmax(-1).cpu())


def distance_from(samples: Samples, llm: Any) -> float:
    """Return the mean total variation distance between the samples' distributions and the engine's."""
    sampling = import_vllm().SamplingParams(max_tokens=1, prompt_logprobs=COMPARED_TOKENS, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in samples.ids], sampling, use_tqdm=False)
    distances = []
    for output, text in zip(outputs, samples.probabilities, strict=True):
        for logprobs, exact in zip(output.prompt_logprobs[-len(text) :], text, strict=True):
            differences = torch.tensor([entry.logprob for entry in logprobs.values()]).exp() - exact[list(logprobs)]
            of_other_tokens = differences.sum().abs()
            distances.append((differences.abs().sum() + of_other_tokens) / 2)
    return float(torch.stack(distances).mean())
