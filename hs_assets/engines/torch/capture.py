"""Captures hidden states from the model classes of transformers, for many conversations in one forward pass."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hs_assets.engines.torch.packed_attention import enable_packing
from hs_assets.engines.torch.packing import pack
from hs_assets.store.specs import StateSpec
from hs_assets.target.model import decoder_of, load_model
from hs_assets.target.pin import Target
from hs_assets.utils.device import upload
from hs_assets.utils.errors import UserError

CPU_BATCH_TOKENS = 2048
GPU_BATCH_TOKENS = 16384
# A narrower target computes such a batch in less time than the host takes to launch it, so it gets a larger one.
FILLING_HIDDEN_SIZE = 2048
MAX_BATCH_FACTOR = 3


class TorchForward:
    """A forward pass of the target, with hooks that copy the chosen layers' outputs."""

    def __init__(self, model: Any, layers: list[int]) -> None:
        """`model` is a decoder without its head, set up `as_served`."""
        self._model = model.eval()
        self._layers = layers
        self._states = torch.empty(0)  # that the hooks fill during a pass
        self._filled: list[int] = []  # the slots that they have filled
        config = model.config.get_text_config()
        blocks = _decoder_layers(model, config.num_hidden_layers)
        self._shape = len(layers) + 1, config.hidden_size
        self.device: torch.device = model.device
        several_devices = len({weight.device for weight in model.parameters()}) > 1  # the layout lives on one device
        self.packs = not several_devices and enable_packing(model, len(blocks))
        # Large enough to fill the device; small enough for a CPU's cache, and for 1 GiB of states.
        wanted = CPU_BATCH_TOKENS
        if self.device.type == "cuda":
            wanted = GPU_BATCH_TOKENS * min(max(1, FILLING_HIDDEN_SIZE // config.hidden_size), MAX_BATCH_FACTOR)
        self.batch_tokens = min(wanted, 2**29 // (self._shape[0] * self._shape[1]))
        if self.packs and self.device.type == "cuda":
            for block in blocks:  # the layers share one graph, and the hooks stay outside it
                block.forward = _compiled_layer(block.forward)
        for slot, layer in enumerate(layers):
            blocks[layer].register_forward_hook(functools.partial(self._copy_output, slot))

    @classmethod
    def load(cls, target: Target, spec: StateSpec) -> "TorchForward":
        return cls(decoder_of(load_model(target, spec.dtype)), spec.layers)

    @torch.no_grad()
    def __call__(self, samples: Sequence[np.ndarray]) -> Tensor:
        """Return [tokens, layers + 1, hidden] for the samples concatenated, on the device. Does not wait for it."""
        if self.packs:
            return self._forward(samples)
        return torch.cat([self._forward([ids]) for ids in samples])

    def _forward(self, samples: Sequence[np.ndarray]) -> Tensor:
        ids = np.concatenate(samples, dtype=np.int64)
        rows = self._model.get_input_embeddings().weight.shape[0]
        if ids.max() >= rows:
            raise UserError(f"The tokenizer gave id {ids.max()}, but the target embeds only {rows}. They do not match.")
        if not self.packs:
            return self._run(upload(ids, self.device)[None])
        packed = pack(samples, self.device)
        return packed.expand(self._run(packed.input_ids, position_ids=packed.position_ids, hs_layout=packed.layout))

    def _run(self, ids: Tensor, **inputs: Any) -> Tensor:
        states = self._states = torch.empty(ids.shape[1], *self._shape, dtype=self._model.dtype, device=self.device)
        self._filled = []
        states[:, -1] = self._model(input_ids=ids, **inputs, use_cache=False).last_hidden_state[0]
        self._states = torch.empty(0)
        wrong = [layer for slot, layer in enumerate(self._layers) if self._filled.count(slot) != 1]
        if wrong:
            raise UserError(
                f"{type(self._model).__name__} skips or repeats layer {wrong[0]} on text. List others in states.layers."
            )
        return states

    def _copy_output(self, slot: int, module: Any, inputs: Any, output: Any) -> None:
        state = output[0] if isinstance(output, tuple | list) else output
        if state.shape != (1, len(self._states), self._shape[1]):
            raise UserError(f"{type(self._model).__name__} does not keep one state per token between its layers.")
        self._states[:, slot] = state[0]
        self._filled.append(slot)


def _decoder_layers(model: Any, count: int) -> torch.nn.ModuleList:
    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return module
    raise UserError(f"Cannot find the {count} decoder layers of {type(model).__name__}, so it cannot be captured.")


def _compiled_layer(forward: Any) -> Any:
    """Return a layer's forward, compiled once for all numbers of tokens and of samples."""
    compiled = torch.compile(forward)

    def run(hidden: Tensor, *args: Any, **options: Any) -> Any:
        # RoPE is a pair of tensors in most families, and one complex tensor in DeepSeek-V2.
        for tensor in tree_leaves([hidden, options.get("position_ids"), options.get("position_embeddings")]):
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, max(1, tensor.dim() - 2))
        for tensor in options["hs_layout"]:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(hidden, *args, **options)

    return run
