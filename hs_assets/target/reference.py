"""Runs the two ends of a target in plain transformers on the CPU: its first layers, its final norm and its head."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig

from hs_assets.target.loading import SAFE_LOADING
from hs_assets.target.model import as_served, model_without_weights
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError

MAX_PARAMETERS = 8 * 10**9  # in the layers that are loaded
NORM_NAMES = ("norm", "norm_f", "ln_f", "final_norm", "final_layernorm", "final_layer_norm", "embedding_norm")


def find_decoder(model: nn.Module, num_layers: int) -> tuple[nn.Module, nn.ModuleList, nn.Module]:
    """Return the text decoder, its layers and its final norm, in a model of transformers or of vLLM."""
    for name, module in model.named_modules():
        parts = dict(module.named_children())
        stacks = [part for part in parts.values() if isinstance(part, nn.ModuleList) and len(part) == num_layers]
        norms = [parts[norm] for norm in NORM_NAMES if norm in parts]
        if stacks and norms and not any(tower in name for tower in ("vision", "visual", "audio")):
            return module, stacks[0], norms[0]
    raise UserError(f"Cannot find the {num_layers} layers and the final norm of {type(model).__name__}.")


class Reference:
    """The part of a target that the capture check compares an engine's states with."""

    def __init__(self, target: Target, depth: int) -> None:
        """Load the first `depth` layers, or as many of them as MAX_PARAMETERS allows."""
        config = target.load(AutoConfig)
        if (getattr(config, "quantization_config", None) or {}).get("quant_method") in ("fp8", "mxfp4"):
            config.quantization_config["dequantize"] = True  # their kernels need a GPU
        skeleton = model_without_weights(target, config)
        if hasattr(config, "quantization_config"):  # the skeleton may be the text model out of a larger one
            skeleton.config.quantization_config = config.quantization_config
        layers = find_decoder(skeleton, target.pin.num_layers)[1][:depth]
        sizes = np.cumsum([sum(weight.numel() for weight in layer.parameters()) for layer in layers])
        self.depth = int((sizes <= MAX_PARAMETERS).sum())
        self._model, report = target.load(
            _truncated_class(type(skeleton), target.pin.num_layers, self.depth),
            config=skeleton.config,
            dtype="auto",
            attn_implementation="eager",
            **SAFE_LOADING,
        )
        if report["missing_keys"]:
            raise UserError(f"transformers finds no {min(report['missing_keys'])} among its weights.")
        self._decoder, self._layers, norm = find_decoder(as_served(self._model), self.depth)
        self.affine = self._measure_norm(norm)  # the final norm's gain and bias

    def passes(self, input_ids: np.ndarray, length: int) -> list[Tensor]:
        """Return the first layer's input and each layer's output, for the start of a row of `length` tokens.

        There is one tensor of [layers + 1, tokens, hidden] for each RoPE that the row may have had. Some targets scale
        theirs: transformers by the row's length, and vLLM by its maximum length.
        """
        config = self._model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") not in ("dynamic", "longrope"):
            return [self._states(input_ids)]
        longest = int(config.max_position_embeddings * (rope.get("factor") or 1))
        # One more token, at the far end, makes the pass as long as that.
        ids = np.append(input_ids, 0)
        return [
            self._states(ids, position_ids=torch.tensor([[*range(len(input_ids)), end - 1]]))[:, :-1]
            for end in (1, length, longest)
        ]

    @torch.no_grad()
    def _states(self, input_ids: np.ndarray, **inputs: Tensor) -> Tensor:
        seen: list[Tensor] = []

        def before(module: Any, args: Any, options: Any) -> None:
            seen.append((args[0] if args else options["hidden_states"])[0].float().clone())

        def after(module: Any, args: Any, output: Any) -> None:
            seen.append((output[0] if isinstance(output, tuple) else output)[0].float().clone())

        hooks = [layer.register_forward_pre_hook(before, with_kwargs=True) for layer in self._layers[:1]]
        hooks += [layer.register_forward_hook(after) for layer in self._layers]
        try:
            self._decoder(input_ids=torch.tensor(input_ids, dtype=torch.long)[None], use_cache=False, **inputs)
        finally:
            for hook in hooks:
                hook.remove()
        return torch.stack(seen)

    @torch.no_grad()
    def logits(self, last: Tensor) -> Tensor:
        """Return the logits that the model's code computes from these last states, which are [rows, hidden]."""
        forward = self._decoder.forward

        def with_last_states(*args: Any, **options: Any) -> Any:
            output = forward(*args, **options)
            output.last_hidden_state = last.to(output.last_hidden_state.dtype)[None]
            return output

        # Not a hook: once vLLM has served a model through transformers' classes, their decoder calls none.
        self._decoder.forward = with_last_states
        try:
            return self._model(torch.zeros(1, len(last), dtype=torch.long), use_cache=False).logits[0].float()
        finally:
            self._decoder.forward = forward

    def scale_before_gain(self, last: Tensor) -> Tensor | None:
        """Return each state's RMS with the final norm's gain and bias undone, which is 1 if that norm made it."""
        if self.affine is None:
            return None
        gain, bias = self.affine
        return ((last.float() - bias) / gain).square().mean(-1).sqrt()

    @torch.no_grad()
    def _measure_norm(self, norm: nn.Module) -> tuple[Tensor, Tensor] | None:
        """Return the norm's gain and bias, or None if the last state is not its output or a gain is zero.

        They are measured, since families store the gain in different ways.
        """
        outputs: list[Tensor] = []
        with norm.register_forward_hook(lambda module, args, output: outputs.append(output)):
            last = self._decoder(input_ids=torch.tensor([[1, 2]]), use_cache=False).last_hidden_state
        if not torch.equal(outputs[-1].flatten(), last.flatten()):
            return None
        signs = 1.0 - 2 * (torch.arange(last.shape[-1]) % 2)
        bias, shifted = copy.deepcopy(norm).float()(torch.stack([0 * signs, 1024 * signs]))
        gain = (shifted - bias) * signs
        return (gain, bias) if gain.all() else None


def _truncated_class(model_class: Any, num_layers: int, depth: int) -> Any:
    """Return a subclass with only the first `depth` layers, so that no others are read. The config stays whole."""

    def build(self: Any, *args: Any, **options: Any) -> None:
        model_class.__init__(self, *args, **options)
        del find_decoder(self, num_layers)[1][depth:]
        self._keys_to_ignore_on_load_unexpected = {".*"}

    return type(model_class.__name__, (model_class,), {"__init__": build, "__module__": model_class.__module__})
