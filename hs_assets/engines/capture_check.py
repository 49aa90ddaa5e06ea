"""The capture check: a few rows of every chunk, compared with what the target must have given.

It runs on the CPU, needs no engine, and so serves for states that another tool made too.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hs_assets.store.specs import StateSpec
from hs_assets.target.pin import Target
from hs_assets.target.reference import Reference
from hs_assets.target.weights import Head, read_parts
from hs_assets.utils.errors import CheckFailed, UserError, first_line
from hs_assets.utils.isolated import Isolated, ProcessLost

ROWS = 3
TOKENS = 32  # from the start of each row
TOP = 20  # likeliest tokens after the end of each row

# Rounding to bfloat16 stays several times under each.
LAYER_BOUND = 0.1  # relative
NORM_BOUND = 0.1  # relative
LOGPROB_BOUND = 0.25  # nats, plus a bfloat16 step of the largest logit

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Probe:
    """What the check needs of one row, on the CPU."""

    id: str
    input_ids: np.ndarray
    states: Tensor  # `excerpt` of its states, before encoding
    stored: Tensor | None = None  # [hidden]: its last token's last state, after encoding and decoding
    logprobs: dict[int, float] | None = None  # the engine's own, for the token that would follow


def rows_to_probe(count: int) -> list[int]:
    """Spread over a batch: a wrong offset shows least in its first row."""
    return sorted({pick * (count - 1) // (ROWS - 1) for pick in range(ROWS)})


def excerpt(states: Tensor) -> Tensor:
    """A copy of the first tokens and the last, from one row's [tokens, layers + 1, hidden]."""
    return torch.cat([states[:TOKENS], states[-1:]])


class CaptureCheck:
    def __init__(self, target: Target, spec: StateSpec, advice: str = "", isolated: bool = False) -> None:
        """`advice` ends every failure's message. A part that this target rules out is left out, with a warning.

        Beside vLLM the check must be `isolated`, so that its transformers pass runs in another process: vLLM runs many
        families through transformers' own classes, and replaces their code while it does.
        """
        self._spec, self._advice = spec, advice
        self._head: Head | None = None
        # One layer more than needed tells a shifted layer from a wrong one. Never most of a real target.
        shallow = bool(spec.layers) and spec.layers[0] < max(4, spec.num_layers // 2)
        depth = spec.layers[0] + 2 if shallow else 0
        self._start_process = partial(Isolated, Reference, target, depth) if isolated else None
        self._process: Isolated | None = None
        self._local: Reference | None = None
        try:
            self._head = read_parts(target).head
        except UserError as error:
            logger.warning("The capture check cannot compare log-probabilities: %s", error)
        if not isolated:
            with _warning_on_failure():
                self._local = Reference(target, depth)

    def close(self) -> None:
        if self._process:
            self._process.close()

    @cached_property
    def _has_reference(self) -> bool:
        """Whether transformers could load the target. An isolated check starts its process here, at its first use."""
        if self._start_process:
            with _warning_on_failure():
                self._process = self._start_process()
        return bool(self._process or self._local)

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(reference, *arguments)`, wherever the reference is."""
        return self._process.call(function, *arguments) if self._process else function(self._local, *arguments)

    def __call__(self, probes: Sequence[Probe]) -> dict[str, float]:
        """The figures, each beside its bound. Raises CheckFailed where one is over it."""
        for probe in probes:
            sizes = probe.states.float().norm(dim=-1)
            if faults := (~sizes.isfinite() | (sizes == 0)).nonzero().tolist():
                raise self._failure(probe, f"{layer_name(self._spec, faults[0][1])} is zero or not finite")
        tokens = sum(len(probe.states) - 1 for probe in probes)
        return {"tokens": tokens, **self._layer(probes), **self._norm(probes), **self._logprobs(probes)}

    def _layer(self, probes: Sequence[Probe]) -> dict[str, float]:
        if not self._has_reference or not self._spec.layers or self._ask(attrgetter("depth")) <= self._spec.layers[0]:
            return {}
        layer, worst = self._spec.layers[0], 0.0
        for probe in probes:
            stored = probe.states[:-1, 0].float()
            passes = self._ask(Reference.passes, probe.input_ids[: len(stored)], len(probe.input_ids))
            if not passes[0].isfinite().all() or passes[0].shape[1:] != stored.shape:
                return {}
            # The median, because rounding sends the odd token to another expert.
            distances = [((stored - own).norm(dim=-1) / own.norm(dim=-1)).nanmedian(1).values for own in passes]
            errors = torch.stack(distances).amin(0)
            error, nearest = float(errors[layer + 1]), int(errors.argmin()) - 1
            if errors.min() < min(error / 2, LAYER_BOUND):
                found = f"the output of layer {nearest}" if nearest >= 0 else "the embedding"
                problem = f"what was captured as layer {layer} is {found}, so the layers are off by {nearest - layer:+}"
                raise self._failure(probe, problem)
            if error > LAYER_BOUND:
                raise self._failure(
                    probe,
                    f"layer {layer} differs from a transformers pass by {error:.0%} (bound {LAYER_BOUND:.0%}) and is "
                    "no layer near it, so the states come from other tokens, other weights or other model settings",
                )
            worst = max(worst, error)
        return {"layer_error": worst, "layer_bound": LAYER_BOUND}

    def _norm(self, probes: Sequence[Probe]) -> dict[str, float]:
        worst = 0.0
        for probe in probes:
            scales = self._ask(Reference.scale_before_gain, probe.states[:, -1]) if self._has_reference else None
            if scales is None:
                return {}
            scale = float(scales.median())
            if abs(scale - 1) > NORM_BOUND:
                raise self._failure(
                    probe,
                    f"the last state is {scale:.3g} times the size that the target's final norm gives, so the final "
                    "norm was skipped or applied with the wrong weights",
                )
            worst = max(worst, abs(scale - 1))
        return {"norm_error": worst, "norm_bound": NORM_BOUND}

    def _logprobs(self, probes: Sequence[Probe]) -> dict[str, float]:
        owns = [probe.logprobs for probe in probes]
        if self._has_reference and not any(owns):  # the engine is transformers, or unknown
            top = self._ask(Reference.logits, torch.stack([probe.states[-1, -1] for probe in probes])).topk(TOP)
            owns = [dict(zip(*row, strict=True)) for row in zip(top.indices.tolist(), top.values.tolist(), strict=True)]
        figures = []
        for probe, own in zip(probes, owns, strict=True):
            if not self._head or not own:
                return {}
            last = probe.states[-1, -1] if probe.stored is None else probe.stored
            # Both are normalized over these tokens alone, so the rest of the head is never read.
            logits = self._head.select(torch.tensor(list(own)), last.device, torch.float32)(last.float())
            error = float((logits.log_softmax(0) - torch.tensor(list(own.values())).log_softmax(0)).abs().mean())
            bound = LOGPROB_BOUND + float(logits.abs().max()) / 128
            if not error <= bound:
                raise self._failure(
                    probe,
                    f"log-probabilities rebuilt from the last state differ from the engine's own by {error:.2f} "
                    f"(bound {bound:.2f}), so that state is from another layer or token, its final norm is wrong, or "
                    "the target changes its logits in a way that training does not know",
                )
            figures.append((error, bound))
        return dict(zip(("logprob_error", "logprob_bound"), max(figures), strict=True))

    def _failure(self, probe: Probe, problem: str) -> CheckFailed:
        return CheckFailed(
            f"The capture check failed on conversation {probe.id!r:.80}: {problem}. "
            f"Its chunk was not committed. {self._advice}".strip()
        )


@contextmanager
def _warning_on_failure() -> Iterator[None]:
    try:
        yield
    except ProcessLost:
        raise  # it says nothing of the target, so the check must not be weakened for it
    except Exception as error:  # any model's code may fail in any way on a CPU
        logger.warning("The capture check has no transformers pass to compare with: %s", first_line(error))


def layer_name(spec: StateSpec, slot: int) -> str:
    return f"layer {spec.layers[slot]}" if slot < len(spec.layers) else "the last state"
