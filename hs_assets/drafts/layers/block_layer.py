"""The decoder layers of the block methods. Their keys and values cover the context and then the slots."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hs_assets.drafts.layers.block_attention import BlockAttention
from hs_assets.drafts.layers.decoder import MLP, linear, rotate
from hs_assets.utils.device import compiled_on_cuda


class DFlashLayer(nn.Module):
    """A Qwen3 decoder layer, compiled in two parts around its attention."""

    k_norm: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._head_dim = config.head_dim
        hidden = config.hidden_size
        query_size = config.num_attention_heads * self._head_dim
        key_size = config.num_key_value_heads * self._head_dim
        self.input_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.q_proj = linear(hidden, query_size)
        self.k_proj = linear(hidden, key_size)
        self.v_proj = linear(hidden, key_size)
        self.o_proj = linear(query_size, hidden)
        self.q_norm = nn.RMSNorm(self._head_dim, config.rms_norm_eps)
        self.mlp = MLP(hidden, config.intermediate_size)
        # The key norm is not trained, because vLLM on a CPU applies the first layer's to every layer's context.
        self.register_buffer("k_norm", torch.ones(self._head_dim))

    def forward(
        self, attention: BlockAttention, rotation: Tensor, context: Tensor, context_rotation: Tensor, hidden: Tensor
    ) -> Tensor:
        """Return the layer's output for slots of [blocks, slots, hidden]."""
        rows = hidden.flatten(0, 1)
        attended = attention.attend(*self._before_attention(rows, rotation, context, context_rotation))
        return self._after_attention(rows, attended).view_as(hidden)

    @compiled_on_cuda
    def _before_attention(
        self, hidden: Tensor, rotation: Tensor, context: Tensor, context_rotation: Tensor
    ) -> tuple[Tensor, ...]:
        return self._project(self.input_layernorm(hidden), rotation, context, context_rotation)

    def _project(
        self, normed: Tensor, slot_rotation: Tensor, context: Tensor, context_rotation: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the queries, keys and values."""

        def heads(tensor: Tensor) -> Tensor:
            return tensor.unflatten(1, (-1, self._head_dim))

        def keys(source: Tensor, rotation: Tensor) -> Tensor:
            normed_keys = F.rms_norm(heads(self.k_proj(source)), [self._head_dim], self.k_norm, self.q_norm.eps)
            return rotate(normed_keys, rotation)

        return (
            rotate(self.q_norm(heads(self.q_proj(normed))), slot_rotation),
            torch.cat([keys(context, context_rotation), keys(normed, slot_rotation)]),
            heads(torch.cat([self.v_proj(context), self.v_proj(normed)])),
        )

    @compiled_on_cuda
    def _after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """Apply the output projection and the MLP, and return the layer's output."""
        hidden = hidden + self.o_proj(attended.flatten(1))
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class DFlash2Layer(DFlashLayer):
    """A layer whose attention and MLP each have a convolution along the block on their input and on their output."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        shape = config.hidden_size, config.dflash_config["conv_kernel_size"], config.dflash_config["conv_group_size"]
        self.attention_conv = DynamicConvolutions(*shape)
        self.mlp_conv = DynamicConvolutions(*shape)

    def forward(
        self, attention: BlockAttention, rotation: Tensor, context: Tensor, context_rotation: Tensor, hidden: Tensor
    ) -> Tensor:
        output_kernel, *projected = self._convolve_and_project(hidden, rotation, context, context_rotation)
        return self._convolve_after_attention(hidden, attention.attend(*projected), output_kernel)

    @compiled_on_cuda
    def _convolve_and_project(
        self, hidden: Tensor, rotation: Tensor, context: Tensor, context_rotation: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the dynamic kernel for the attention's output, and the queries, keys and values."""
        convolved, output_kernel = self.attention_conv.on_input(self.input_layernorm(hidden))
        return output_kernel, *self._project(convolved.flatten(0, 1), rotation, context, context_rotation)

    @compiled_on_cuda
    def _convolve_after_attention(self, hidden: Tensor, attended: Tensor, output_kernel: Tensor) -> Tensor:
        hidden = hidden + self.attention_conv.on_output(self.o_proj(attended.flatten(1)).view_as(hidden), output_kernel)
        convolved, output_kernel = self.mlp_conv.on_input(self.post_attention_layernorm(hidden))
        transformed = self.mlp(convolved.flatten(0, 1)).view_as(hidden)
        return hidden + self.mlp_conv.on_output(transformed, output_kernel)


class DynamicConvolutions(nn.Module):
    """Two causal depthwise convolutions along a block, for the input and the output of one module.

    Each kernel has a fixed part for each channel, and a part for each group of channels that is computed from the
    slot's input. Both convolutions start as the identity.
    """

    def __init__(self, hidden: int, taps: int, group_size: int) -> None:
        super().__init__()
        self._taps = taps
        self._groups = hidden // group_size
        self.base_kernel = nn.Parameter(torch.zeros(2, taps, hidden))
        self.base_kernel.data[:, 0] = 1
        self.kernel_projection = linear(hidden, 2 * taps * self._groups, gain=0)

    def on_input(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return the convolved input, and the dynamic kernel that `on_output` needs."""
        input_kernel, output_kernel = self.kernel_projection(slots).chunk(2, -1)
        return self._convolve(slots, self.base_kernel[0], input_kernel), output_kernel.contiguous()

    def on_output(self, slots: Tensor, dynamic_kernel: Tensor) -> Tensor:
        """Return the convolved output."""
        return self._convolve(slots, self.base_kernel[1], dynamic_kernel)

    def _convolve(self, slots: Tensor, base_kernel: Tensor, dynamic_kernel: Tensor) -> Tensor:
        grouped = slots.unflatten(-1, (self._groups, -1))
        taps = zip(base_kernel.unflatten(-1, (self._groups, -1)), dynamic_kernel.chunk(self._taps, -1), strict=True)
        total = torch.zeros_like(grouped)
        for distance, (base, dynamic) in enumerate(taps):
            earlier = F.pad(grouped, (0, 0, 0, 0, distance, 0))[:, : slots.shape[1]]
            total = total + (base + dynamic[..., None]) * earlier
        return total.flatten(-2)
