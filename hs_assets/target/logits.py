"""Measures the scale and the soft cap that a target applies to its logits, by running the target's code."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from hs_assets.target.model import decoder_of, model_without_weights
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError, first_line

# Raw outputs of the head: a tiny one shows the scale, a huge one shows the cap, and the others confirm both.
RAW_LOGITS = torch.tensor([2.0**-12, -1, 0.5, 4, -30, 300, 2.0**30])

logger = logging.getLogger(__name__)


def scale_and_cap(target: Target, config: Any) -> tuple[float, float | None]:
    """Return the factor on the target's logits, and their soft cap. Raises UserError if it does more to them."""
    try:
        logits = _transformed_logits(target, config)
    except Exception as error:  # code that only a server can run. The capture check will find a wrong scale
        logger.warning("The scale of the logits is taken from the config, since the model fails: %s", first_line(error))
        return _scale_and_cap_from_config(config.get_text_config())
    scale = float(logits[0] / RAW_LOGITS[0])
    largest = float(logits[-1])
    cap = None if math.isclose(largest, scale * float(RAW_LOGITS[-1]), rel_tol=1e-3) else largest
    rebuilt = torch.tanh(RAW_LOGITS * scale / cap) * cap if cap else RAW_LOGITS * scale
    if not torch.allclose(rebuilt, logits, rtol=1e-3, atol=0):
        raise UserError(
            f"{target.model} ({config.model_type}) does more to its logits than scale and cap them, "
            "so its distribution cannot be rebuilt from stored states. Choose another target."
        )
    return scale, cap


def _scale_and_cap_from_config(config: Any) -> tuple[float, float | None]:
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return scale, getattr(config, "final_logit_softcapping", None)


class _DecoderOutput:
    """Stands in for whatever a decoder returns."""

    def __init__(self, last: Tensor) -> None:
        self.last_hidden_state = last

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


@torch.no_grad()
def _transformed_logits(target: Target, config: Any) -> Tensor:
    """Return what the model's code makes of RAW_LOGITS.

    The model has no weights: its decoder is replaced to output them, and its head to pass on the first channel.
    """
    model = model_without_weights(target, config).eval()
    last = RAW_LOGITS[None, :, None].repeat(1, 1, config.get_text_config().hidden_size)
    head = model.get_output_embeddings()
    head_parent = next(part for part in reversed(list(model.modules())) if part is not head and _contains(part, head))
    for part in (decoder_of(model), *head_parent.children()):
        if _contains(part, model.get_input_embeddings()):
            part.forward = lambda *args, **options: _DecoderOutput(last)
    model.get_input_embeddings().forward = lambda ids: last
    head.weight = torch.nn.Parameter(torch.ones(1, 1))  # some models ask for its device and type
    head.forward = lambda states: states[..., :1].expand(*states.shape[:-1], head.out_features).clone()
    logits = model(input_ids=torch.ones(1, len(RAW_LOGITS), dtype=torch.long)).logits
    return logits[0, :, 0].float().cpu()


def _contains(module: torch.nn.Module, part: torch.nn.Module) -> bool:
    return any(child is part for child in module.modules())
