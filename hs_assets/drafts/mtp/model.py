"""MTP: heads of the target's family, which draft from its final hidden state and share its embedding and LM head.

Servers run the two forms differently, and training follows them. A single head is rolled out, as EAGLE3 is. With
several heads, each runs over the whole conversation with a separate KV cache, on the output of the head before.
"""

import re
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from hs_assets.drafts.autoregressive import AutoregressiveDraft
from hs_assets.drafts.base import Config
from hs_assets.drafts.layers.decoder import final_state_rms
from hs_assets.drafts.layers.rollout import Rollouts, find_rollouts
from hs_assets.drafts.layers.rollout_attention import KeysValues, attend
from hs_assets.drafts.mtp.layer import Attention, ModelFamily, unstack_experts
from hs_assets.drafts.mtp.layouts import (
    MIMO,
    MIMO_ARCHITECTURE,
    NATIVE_LAYOUTS,
    PARTS,
    HeadPlan,
    plan_for,
    plan_heads,
    text_config,
)
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts, Weights
from hs_assets.utils.device import upload
from hs_assets.utils.errors import UserError

MAX_HEADS = 16


class Mtp(AutoregressiveDraft):
    """One or more MTP heads. `blocks` holds their decoder layers, and `around` their norms and input projections."""

    method = "mtp"
    has_own_rope = False
    embedding: Tensor
    undo_gain: Tensor | None

    @staticmethod
    def new_config(target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Config:
        files = _target_files(target)
        return plan_for(files.config(), files.names, settings).config

    @staticmethod
    def read_config(config: Config, target: TargetParts, name: str) -> Config | None:
        heads = _head_count(config)
        if not heads:
            return None
        expected = _plan(target, heads).config
        for key in ("hidden_size", "num_hidden_layers"):
            if text_config(config).get(key) != text_config(expected).get(key):
                raise UserError(f"{name} was made for another target: its width or its number of layers differs.")
        model_type = config.get("model_type")
        if model_type != expected["model_type"]:
            raise UserError(f"{name} has {model_type}'s layout, but this target takes {expected['model_type']}'s.")
        return expected

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__(target, config, vocabulary, settings)
        self.plan = _plan(target, _head_count(config))
        self.layers = []
        self.target_overrides = self.plan.overrides
        self._files = _target_files(target)
        if self.plan.heads > 1:
            self.max_steps = self.plan.heads
            self.steps = min(self.steps, self.max_steps)
            self.mismatch_hint = "Above all, check that this vLLM gives each step its own head, as 0.36 does."
        self.is_shipped = bool(self.plan.shipped)

        self.family = ModelFamily(self.plan.layer_config)
        # In some layouts, all heads share one set of the modules around the layer.
        prefixes = {self.plan.prefix(self.plan.layout.parts_prefix, head) for head in range(self.plan.heads)}
        with torch.device("meta"):
            self.blocks = nn.ModuleList(self.family.layer() for _ in range(self.plan.heads))
            self.around = nn.ModuleList(self._new_parts() for _ in prefixes)
        self._init_weights()
        self.register_buffer("embedding", target.embedding, persistent=False)
        self.register_buffer("undo_gain", self._inverse_final_gain(), persistent=False)

    def _new_parts(self) -> nn.ModuleDict:
        width = self.family.config.hidden_size
        fc = nn.Linear(2 * width, width, bias=False)
        return nn.ModuleDict({part: fc if part == "fc" else self.family.norm() for part in PARTS})

    def _init_weights(self) -> None:
        for modules in (self.blocks, self.around):
            modules.to_empty(device=torch.get_default_device())
        for name, weight in self.named_parameters():
            if weight.dim() == 1:
                nn.init.constant_(weight, 0 if name.endswith("bias") else 1 - self.plan.layout.gain_offset)
            else:
                nn.init.normal_(weight, std=0.5 * weight.shape[-1] ** -0.5)

    def _inverse_final_gain(self) -> Tensor | None:
        """Return, for MiMo only, the reciprocal of the gain of the target's final norm.

        MiMo gives its head the hidden state from before that norm. The head norms it again, so only the gain matters.
        """
        if self._files.config().get("architectures") != [MIMO_ARCHITECTURE]:
            return None
        gain = self._files.read("model.norm.weight")
        return None if gain is None else gain.float().reciprocal().nan_to_num(posinf=0, neginf=0)

    @torch.no_grad()
    def calibrate(self, batch: Batch, warm: bool) -> None:
        """Load the target's heads if it ships any. Otherwise, scale the new heads' outputs like the target's states."""
        if self.plan.heads > self.steps:
            raise UserError(f"draft.start has {self.plan.heads} MTP heads. Set draft.steps: {self.plan.heads}.")
        if warm:
            return
        if self.plan.shipped:
            self.load_shipped()
            return
        rms = final_state_rms(batch)
        for parts in self.around:
            parts.get_parameter("norm.weight").copy_(rms - self.plan.layout.gain_offset)

    def shipped_draft(self, target: TargetParts) -> "Mtp | None":
        if not self.plan.shipped:
            return None
        draft = Mtp(target, _plan(target, heads=None).config, self.vocabulary, self.settings)
        draft.load_shipped()
        return draft

    @torch.no_grad()
    def load_shipped(self) -> None:
        """Load the heads that the target ships. Any further heads start as copies of its last one."""
        shipped_names = set(self._files.names)
        for head in range(self.plan.heads):
            source = min(head, self.plan.shipped - 1)
            for name, tensor in self._head_tensors(head, named_as=source).items():
                # The target's files may hold the experts as a stack or one by one.
                parts = {name: tensor} if name in shipped_names else unstack_experts({name: tensor})
                for part_name, part in parts.items():
                    part.copy_(self._read_shipped(part_name, part.shape))

    def _read_shipped(self, name: str, shape: torch.Size) -> Tensor:
        tensor = self._files.read(name)
        if tensor is None or tensor.shape != shape:
            raise UserError(f"The target's MTP head lacks {name} of shape {tuple(shape)}. Download the target again.")
        # Routers use only the differences between these biases, which bfloat16 would lose beside their common part.
        return tensor - tensor.min() if name.endswith("e_score_correction_bias") else tensor

    def unroll(self, batch: Batch, rollouts: Rollouts) -> list[Tensor]:
        ids = upload(batch.input_ids.astype(np.int64), batch.states.device)
        if self.plan.heads == 1:
            return self._unroll_shared_head(batch, ids, rollouts)
        return self._unroll_separate_heads(batch, ids, rollouts)

    def _target_state(self, batch: Batch) -> Tensor:
        """Return the target's final hidden state in the form that the first head reads."""
        return batch.states[:, -1] if self.undo_gain is None else batch.states[:, -1] * self.undo_gain

    def _unroll_shared_head(self, batch: Batch, ids: Tensor, rollouts: Rollouts) -> list[Tensor]:
        rows = rollouts.rows
        cache: list[KeysValues] = []
        attention = partial(_attend, cache, rollouts)
        outputs = [self._step(0, self._target_state(batch), ids.roll(-1), rollouts.positions, attention, rows)]
        for step in range(1, self.steps):
            tokens = ids.roll(-1 - step)[rows]
            positions = rollouts.positions[rows] + step
            outputs.append(self._step(0, outputs[-1], tokens, positions, attention, None))
        return outputs

    def _unroll_separate_heads(self, batch: Batch, ids: Tensor, rollouts: Rollouts) -> list[Tensor]:
        hidden = self._target_state(batch)
        all_rows = find_rollouts(replace(batch, loss_mask=np.ones_like(batch.loss_mask)), 1, batch.states.device)
        outputs = []
        # The next head attends to the prompt too, so every head but the last computes its output for all rows.
        last = self.steps - 1
        for head in range(last):
            attention = partial(_attend, [], all_rows)
            hidden = self._step(head, hidden, ids.roll(-1 - head), rollouts.positions, attention, None)
            outputs.append(hidden[rollouts.rows])
        attention = partial(_attend, [], rollouts)
        outputs.append(self._step(last, hidden, ids.roll(-1 - last), rollouts.positions, attention, rollouts.rows))
        return outputs

    def _step(
        self, head: int, hidden: Tensor, ids: Tensor, positions: Tensor, attention: Attention, rows: Tensor | None
    ) -> Tensor:
        """Run one head on hidden states and their next tokens. Return its output, only for `rows` if they are given."""
        layout = self.plan.layout
        parts = self._parts_of(head)
        token = self.embedding[ids]
        if layout.zero_first_token:
            token = token * (positions > 0)[:, None]
        halves = [parts["token_norm"](token.to(hidden.dtype)), parts["hidden_norm"](hidden)]
        x = parts["fc"](torch.cat(halves[::-1] if layout.state_first else halves, 1))
        return parts["norm"](self.family.run(self.blocks[head], x, positions, attention, rows))

    def _parts_of(self, head: int) -> nn.ModuleDict:
        return cast(nn.ModuleDict, self.around[head % len(self.around)])

    def export(self) -> dict[str, Tensor]:
        return {name: torch.cat(parts) if len(parts) > 1 else parts[0] for name, parts in self._export_parts().items()}

    def load_export(self, tensors: dict[str, Tensor]) -> None:
        for name, parts in self._export_parts().items():
            for part, given in zip(parts, tensors[name].split([len(part) for part in parts]), strict=True):
                part.copy_(given)

    def normalize_export(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Unstack the experts, and drop any embedding and LM head, since a server always uses the target's."""
        ignored = ("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight")
        return unstack_experts({name: tensor for name, tensor in tensors.items() if not name.endswith(ignored)})

    def _export_parts(self) -> dict[str, list[Tensor]]:
        """Return, for each exported tensor, the views of our weights that are concatenated to make it."""
        tensors: dict[str, Tensor] = {}
        for head in range(self.plan.heads):
            tensors |= self._head_tensors(head, named_as=head)
        parts: dict[str, list[Tensor]] = {}
        for name, tensor in unstack_experts(tensors).items():
            key = re.sub(r"\.[qkv]_proj", ".qkv_proj", name) if self.plan.layout.fused_qkv else name
            parts.setdefault(key, []).append(tensor)
        return parts

    def _head_tensors(self, head: int, named_as: int) -> dict[str, Tensor]:
        """Return views of a head's weights, under the names that the head numbered `named_as` has in a checkpoint."""
        layout = self.plan.layout
        layer_prefix = self.plan.prefix(layout.layer_prefix, named_as)
        parts_prefix = self.plan.prefix(layout.parts_prefix, named_as)
        block = self.blocks[head]
        tensors = {layer_prefix + name: tensor for name, tensor in (*block.named_parameters(), *block.named_buffers())}
        for part, name in zip(PARTS, layout.part_names, strict=True):
            tensors[f"{parts_prefix}{name}.weight"] = self._parts_of(head).get_parameter(f"{part}.weight")
        return {name: tensor.detach() for name, tensor in tensors.items()}


def _attend(cache: list[KeysValues], rollouts: Rollouts, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Append the keys and values to `cache`, and return the attention output.

    The first call with a cache has every row of the batch, and later calls have only the rollouts' rows.
    """
    cache.append((key, value))
    if len(query) == len(rollouts.rows):
        return attend(query, cache[0], cache[1:], rollouts)
    return torch.zeros_like(query).index_copy(0, rollouts.rows, attend(query[rollouts.rows], cache[0], [], rollouts))


def _target_files(target: TargetParts) -> Weights:
    assert target.files, "an MTP head is made from the target's files"
    return target.files


def _head_count(config: Config) -> int | None:
    """Return the number of heads that a folder's config declares, or None if it is not an MTP draft."""
    is_mimo = config.get("architectures") == [MIMO_ARCHITECTURE]
    layout = MIMO if is_mimo else NATIVE_LAYOUTS.get(str(config.get("model_type")))
    if layout is None:
        return None
    count = text_config(config).get(layout.count_key)
    return count if isinstance(count, int) and 0 < count <= MAX_HEADS else None


def _plan(target: TargetParts, heads: int | None) -> HeadPlan:
    files = _target_files(target)
    return plan_heads(files.config(), files.names, heads)
