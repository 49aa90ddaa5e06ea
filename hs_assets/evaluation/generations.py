"""The target's own answers, and their hidden states."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from hs_assets.engines.capture import CaptureEngine, capture_batch
from hs_assets.engines.generation import Reply
from hs_assets.evaluation.statistics import served_counts
from hs_assets.states.shards import Batch
from hs_assets.training.dataset import pack
from hs_assets.utils.device import default_device
from hs_assets.utils.errors import UserError, first_line


@dataclass(frozen=True)
class Generation:
    """A prompt and the target's answer to it, as token ids."""

    prompt: list[int]
    answer: list[int]


def served_acceptance(replies: list[Reply], steps: int) -> np.ndarray:
    """Return the acceptance counts of each of vLLM's replies."""
    return np.array([served_counts(reply.accepted or [], len(reply.token_ids or []), steps) for reply in replies])


def capture_generations(
    generations: list[Generation], engine: CaptureEngine, batch_tokens: int
) -> Iterator[tuple[np.ndarray, Batch]]:
    """Yield batches of hidden states, each with the numbers of its generations.

    An answer of one token leaves nothing to draft, and is left out.
    """
    ids = [np.array(generation.prompt + generation.answer, np.int32) for generation in generations]
    lengths = np.array([len(sample) for sample in ids], np.int64)
    draftable = np.flatnonzero([len(generation.answer) > 1 for generation in generations])
    for group in pack(draftable, lengths, batch_tokens):
        samples = [ids[number] for number in group]
        mask = np.concatenate([np.arange(len(ids[number])) >= len(generations[number].prompt) for number in group])
        yield group, Batch(lengths[group], np.concatenate(samples), mask, capture_batch(engine, samples))


def offload(batch: Batch, folder: str, dtype: torch.dtype) -> Callable[[], Batch]:
    """Write a batch's states to disk, and return a function that loads the batch again.

    So the target and a draft need not be on the device at the same time.
    """
    file = Path(folder, f"{uuid.uuid4().hex}.safetensors")
    without_states = replace(batch, states=torch.empty(0))
    try:
        save_file({"states": batch.states.cpu().contiguous()}, file)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot keep states in {folder}: {first_line(error)} Set TMPDIR to a larger disk.") from None
    return lambda: replace(without_states, states=load_file(file)["states"].to(default_device(), dtype))
