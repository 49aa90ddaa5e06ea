"""The capture check, which compares a few rows of every chunk with what the target must have given.

It runs on the CPU and needs no engine, so it also works for states that another tool made.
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

PROBED_ROWS = 3
PROBED_TOKENS = 32  # from the start of each row
TOP_LOGPROBS = 20  # likeliest tokens after the end of each row

# The error from rounding to bfloat16 stays several times under each bound.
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
    """Return the indices of rows to check. They are spread out, since a wrong offset shows least in the first."""
    return sorted({pick * (count - 1) // (PROBED_ROWS - 1) for pick in range(PROBED_ROWS)})


def excerpt(states: Tensor) -> Tensor:
    """Return a copy of the first tokens and the last one, from one row's [tokens, layers + 1, hidden]."""
    return torch.cat([states[:PROBED_TOKENS], states[-1:]])


class CaptureCheck:
    """Checks the first captured layer, the final norm, and the log-probabilities that the last state gives."""

    def __init__(self, target: Target, spec: StateSpec, advice: str = "", isolated: bool = False) -> None:
        """`advice` ends every failure's message. A part that cannot run on this target is skipped, with a warning.

        Beside vLLM the check must be `isolated`, so that its transformers pass runs in another process: vLLM runs many
        families through transformers' own classes, and replaces their code while it does.
        """
        self._spec = spec
        self._advice = advice
        self._head: Head | None = None
        # One layer more than needed tells a shifted layer from a wrong one. Most of a real target is never loaded.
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
        """Return whether transformers could load the target. An isolated check starts its process at first use."""
        if self._start_process:
            with _warning_on_failure():
                self._process = self._start_process()
        return bool(self._process or self._local)

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(reference, *arguments)`, wherever the reference is."""
        return self._process.call(function, *arguments) if self._process else function(self._local, *arguments)

    def __call__(self, probes: Sequence[Probe]) -> dict[str, float]:
        """Return each measured error beside its bound. Raises CheckFailed if one is over it."""
        for probe in probes:
            sizes = probe.states.float().norm(dim=-1)
            if faults := (~sizes.isfinite() | (sizes == 0)).nonzero().tolist():
                raise self._failure(probe, f"{layer_name(self._spec, faults[0][1])} is zero or not finite")
        tokens = sum(len(probe.states) - 1 for probe in probes)
        return {
            "tokens": tokens,
            **self._check_layer(probes),
            **self._check_norm(probes),
            **self._check_logprobs(probes),
        }

    def _check_layer(self, probes: Sequence[Probe]) -> dict[str, float]:
        """Compare the first captured layer with a transformers pass."""
        if not self._has_reference or not self._spec.layers or self._ask(attrgetter("depth")) <= self._spec.layers[0]:
            return {}
        layer = self._spec.layers[0]
        worst = 0.0
        for probe in probes:
            errors = self._errors_by_layer(probe)
            if errors is None:
                return {}
            error = float(errors[layer + 1])
            nearest = int(errors.argmin()) - 1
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

    def _errors_by_layer(self, probe: Probe) -> Tensor | None:
        """Return the first captured layer's relative distance from the embedding, and from each reference layer.

        Return None if the reference gives nothing to compare with.
        """
        captured = probe.states[:-1, 0].float()
        passes = self._ask(Reference.passes, probe.input_ids[: len(captured)], len(probe.input_ids))
        if not passes[0].isfinite().all() or passes[0].shape[1:] != captured.shape:
            return None
        errors = [(captured - expected).norm(dim=-1) / expected.norm(dim=-1) for expected in passes]
        # The median over tokens, because rounding sends the odd token to another expert.
        return torch.stack([error.nanmedian(1).values for error in errors]).amin(0)

    def _check_norm(self, probes: Sequence[Probe]) -> dict[str, float]:
        """Check that the last state has the size that the final norm gives."""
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

    def _check_logprobs(self, probes: Sequence[Probe]) -> dict[str, float]:
        """Compare the log-probabilities that training's head makes of the last state with the engine's."""
        results = []
        for probe, expected in zip(probes, self._expected_logprobs(probes), strict=True):
            if not self._head or not expected:
                return {}
            last = probe.states[-1, -1] if probe.stored is None else probe.stored
            # Both are normalized over these tokens alone, so the rest of the head is never read.
            logits = self._head.select(torch.tensor(list(expected)), last.device, torch.float32)(last.float())
            error = float((logits.log_softmax(0) - torch.tensor(list(expected.values())).log_softmax(0)).abs().mean())
            bound = LOGPROB_BOUND + float(logits.abs().max()) / 128
            if not error <= bound:  # which is also true of NaN
                raise self._failure(
                    probe,
                    f"log-probabilities rebuilt from the last state differ from the engine's own by {error:.2f} "
                    f"(bound {bound:.2f}), so that state is from another layer or token, its final norm is wrong, or "
                    "the target changes its logits in a way that training does not know",
                )
            results.append((error, bound))
        error, bound = max(results)
        return {"logprob_error": error, "logprob_bound": bound}

    def _expected_logprobs(self, probes: Sequence[Probe]) -> Sequence[dict[int, float] | None]:
        """Return the engine's log-probabilities for each probe or, if it gives none, the reference's top logits."""
        given = [probe.logprobs for probe in probes]
        if not self._has_reference or any(given):
            return given
        last_states = torch.stack([probe.states[-1, -1] for probe in probes])
        top = self._ask(Reference.logits, last_states).topk(TOP_LOGPROBS)
        rows = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        return [dict(zip(tokens, logits, strict=True)) for tokens, logits in rows]

    def _failure(self, probe: Probe, problem: str) -> CheckFailed:
        return CheckFailed(
            f"The capture check failed on conversation {probe.id!r:.80}: {problem}. "
            f"Its chunk was not committed. {self._advice}".strip()
        )


@contextmanager
def _warning_on_failure() -> Iterator[None]:
    """Turn a failure to load the reference into a warning."""
    try:
        yield
    except ProcessLost:
        raise  # it says nothing of the target, so the check must not be weakened for it
    except Exception as error:  # any model's code may fail in any way on a CPU
        logger.warning("The capture check has no transformers pass to compare with: %s", first_line(error))


def layer_name(spec: StateSpec, slot: int) -> str:
    """Return the name, for messages, of the state at this index of a token's states."""
    return f"layer {spec.layers[slot]}" if slot < len(spec.layers) else "the last state"
