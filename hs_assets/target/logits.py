"""What a target does to its logits besides the product with its head, measured from its own code."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from hs_assets.target.model import decoder_of, model_without_weights
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError, first_line

PRODUCTS = torch.tensor([2.0**-12, -1, 0.5, 4, -30, 300, 2.0**30])

logger = logging.getLogger(__name__)


def scale_and_cap(target: Target, config: Any) -> tuple[float, float | None]:
    try:
        logits = _logits_of_products(target, config)
    except Exception as error:  # code that only a server can run. The capture check will find a wrong scale
        logger.warning("The scale of the logits is taken from the config, since the model fails: %s", first_line(error))
        text = config.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        return scale, getattr(text, "final_logit_softcapping", None)
    scale, largest = float(logits[0] / PRODUCTS[0]), float(logits[-1])
    cap = None if math.isclose(largest, scale * float(PRODUCTS[-1]), rel_tol=1e-3) else largest
    rebuilt = torch.tanh(PRODUCTS * scale / cap) * cap if cap else PRODUCTS * scale
    if not torch.allclose(rebuilt, logits, rtol=1e-3, atol=0):
        raise UserError(
            f"{target.model} ({config.model_type}) does more to its logits than scale and cap them, "
            "so its distribution cannot be rebuilt from stored states. Choose another target."
        )
    return scale, cap


class _Output:
    """Stands for whatever a decoder returns."""

    def __init__(self, last: Tensor) -> None:
        self.last_hidden_state = last

    def __getitem__(self, place: Any) -> Any:
        return (self.last_hidden_state,)[place]

    def __getattr__(self, name: str) -> None:
        return None


@torch.no_grad()
def _logits_of_products(target: Target, config: Any) -> Tensor:
    """Runs the model without weights: its decoder gives PRODUCTS, and its head hands on the first channel."""
    model = model_without_weights(target, config).eval()
    last = PRODUCTS[None, :, None].repeat(1, 1, config.get_text_config().hidden_size)
    head = model.get_output_embeddings()
    owner = next(part for part in reversed(list(model.modules())) if part is not head and _holds(part, head))
    for part in (decoder_of(model), *owner.children()):
        if _holds(part, model.get_input_embeddings()):
            part.forward = lambda *args, **options: _Output(last)
    model.get_input_embeddings().forward = lambda ids: last
    head.weight = torch.nn.Parameter(torch.ones(1, 1))  # some models ask for its device and type
    head.forward = lambda states: states[..., :1].expand(*states.shape[:-1], head.out_features).clone()
    logits = model(input_ids=torch.ones(1, len(PRODUCTS), dtype=torch.long)).logits
    return logits[0, :, 0].float().cpu()


def _holds(module: torch.nn.Module, part: torch.nn.Module) -> bool:
    return any(child is part for child in module.modules())
