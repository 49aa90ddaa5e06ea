"""MTP: heads of the target's own family, which draft from its last state through its embedding and head.

Servers run the two forms differently, and training follows them. One shared head drafts a chain, as EAGLE3 does.
Of several heads, each runs over the whole conversation with a cache of its own, on the output of the one before.
"""

import re
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from hs_assets.drafts.autoregressive import ChainDraft
from hs_assets.drafts.base import Config
from hs_assets.drafts.layers.decoder import last_state_size
from hs_assets.drafts.layers.rollout import Chains, find_chains
from hs_assets.drafts.layers.rollout_attention import Pair, attend
from hs_assets.drafts.mtp.layer import Attention, Family, apart
from hs_assets.drafts.mtp.layouts import MIMO, MIMO_MODEL, PARTS, SHIPPING, Plan, plan_for, plan_heads
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts, Weights
from hs_assets.utils.device import upload
from hs_assets.utils.errors import UserError

FINE_TUNING_PACE = 0.1


class Mtp(ChainDraft):
    method, full_vocabulary, has_own_rope = "mtp", True, False
    embedding: Tensor
    undo_gain: Tensor | None

    @staticmethod
    def new_config(target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Config:
        return plan_for(_files(target).config(), _files(target).names, settings).config

    @staticmethod
    def read_config(config: Config, target: TargetParts, name: str) -> Config | None:
        if not _count(config):
            return None
        own = _plan(config, target).config
        if any(_text(config).get(key) != _text(own).get(key) for key in ("hidden_size", "num_hidden_layers")):
            raise UserError(f"{name} was made for another target: its width or its number of layers differs.")
        if (kind := config.get("model_type")) != own["model_type"]:
            raise UserError(f"{name} has {kind}'s layout, but this target takes {own['model_type']}'s.")
        return own

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__(target, config, vocabulary, settings)
        self.plan = plan = _plan(config, target)
        self.layers, self.target_overrides, self._files = [], plan.overrides, _files(target)
        self.max_steps = plan.heads if plan.heads > 1 else None
        self.steps = min(self.steps, self.max_steps or self.steps)
        self.pace = FINE_TUNING_PACE if plan.shipped else 1.0
        self.family = Family(plan.layer)
        sets = len({plan.prefix(plan.layout.around, head) for head in range(plan.heads)})
        with torch.device("meta"):
            self.blocks = nn.ModuleList(self.family.layer() for _ in range(plan.heads))
            self.around = nn.ModuleList(self._parts() for _ in range(sets))
        for modules in (self.blocks, self.around):
            modules.to_empty(device=torch.get_default_device())
        for name, weight in self.named_parameters():
            if weight.dim() == 1:
                nn.init.constant_(weight, 0 if name.endswith("bias") else 1 - plan.layout.gain_offset)
            else:
                nn.init.normal_(weight, std=0.5 * weight.shape[-1] ** -0.5)

        self.register_buffer("embedding", target.embedding, persistent=False)
        # MiMo hands its head the state before the final norm. The head norms it again, so only the gain matters.
        early = self._files.config().get("architectures") == [MIMO_MODEL]
        gain = self._files.read("model.norm.weight") if early else None
        undo = None if gain is None else gain.float().reciprocal().nan_to_num(posinf=0, neginf=0)
        self.register_buffer("undo_gain", undo, persistent=False)

    def _parts(self) -> nn.ModuleDict:
        width = self.family.config.hidden_size
        fc = nn.Linear(2 * width, width, bias=False)
        return nn.ModuleDict({part: fc if part == "fc" else self.family.norm() for part in PARTS})

    @torch.no_grad()
    def calibrate(self, batch: Batch, warm: bool) -> None:
        """New heads give states of the target's size."""
        if self.plan.heads > self.steps:
            raise UserError(f"draft.start has {self.plan.heads} MTP heads. Set draft.steps: {self.plan.heads}.")
        if warm:
            return
        if self.plan.shipped:
            self.load_shipped()
            return
        size = last_state_size(batch)
        for parts in self.around:
            parts.get_parameter("norm.weight").copy_(size - self.plan.layout.gain_offset)

    @torch.no_grad()
    def load_shipped(self) -> None:
        """Heads beyond those that the target ships start as its last."""
        names = set(self._files.names)
        for head in range(self.plan.heads):
            for name, whole in self._tensors(head, min(head, self.plan.shipped - 1)).items():
                for part, own in ({name: whole} if name in names else apart({name: whole})).items():
                    own.copy_(self._shipped(part, own.shape))

    def _shipped(self, name: str, shape: torch.Size) -> Tensor:
        tensor = self._files.read(name)
        if tensor is None or tensor.shape != shape:
            raise UserError(f"The target's MTP head lacks {name} of shape {tuple(shape)}. Download the target again.")
        # Routers use only the differences between these biases, which bfloat16 would lose beside their common part.
        return tensor - tensor.min() if name.endswith("e_score_correction_bias") else tensor

    def unroll(self, batch: Batch, chains: Chains) -> list[Tensor]:
        device = batch.states.device
        ids, rows = upload(batch.input_ids.astype(np.int64), device), chains.rows
        hidden = batch.states[:, -1] if self.undo_gain is None else batch.states[:, -1] * self.undo_gain
        outputs, cache = [], list[Pair]()
        if self.plan.heads == 1:
            attention = partial(_attend, cache, chains)
            outputs.append(self._step(0, hidden, ids.roll(-1), chains.positions, attention, rows))
            for step in range(1, self.steps):
                tokens, positions = ids.roll(-1 - step)[rows], chains.positions[rows] + step
                outputs.append(self._step(0, outputs[-1], tokens, positions, attention, None))
            return outputs
        every = find_chains(replace(batch, loss_mask=np.ones_like(batch.loss_mask)), 1, device)
        for head in range(self.steps):
            last = head == self.steps - 1  # only its prompt rows feed no other head
            attention = partial(_attend, [], chains if last else every)
            hidden = self._step(head, hidden, ids.roll(-1 - head), chains.positions, attention, rows if last else None)
            outputs.append(hidden if last else hidden[rows])
        return outputs

    def _step(
        self, head: int, hidden: Tensor, ids: Tensor, positions: Tensor, attention: Attention, rows: Tensor | None
    ) -> Tensor:
        layout, parts = self.plan.layout, cast(nn.ModuleDict, self.around[head % len(self.around)])
        token = self.embedding[ids] * (positions > 0)[:, None] if layout.blank_start else self.embedding[ids]
        halves = [parts["token_norm"](token.to(hidden.dtype)), parts["hidden_norm"](hidden)]
        x = parts["fc"](torch.cat(halves[::-1] if layout.state_first else halves, 1))
        return parts["norm"](self.family.run(self.blocks[head], x, positions, attention, rows))

    def export(self) -> dict[str, Tensor]:
        return {name: torch.cat(parts) if len(parts) > 1 else parts[0] for name, parts in self._served().items()}

    def load_export(self, tensors: dict[str, Tensor]) -> None:
        for name, parts in self._served().items():
            for own, given in zip(parts, tensors[name].split([len(part) for part in parts]), strict=True):
                own.copy_(given)

    def usual_names(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A server lends the target's embedding and head, whatever the folder holds."""
        lent = ("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight")
        return apart({name: tensor for name, tensor in tensors.items() if not name.endswith(lent)})

    def _served(self) -> dict[str, list[Tensor]]:
        """The memory of which each exported tensor is made."""
        served: dict[str, list[Tensor]] = {}
        tensors = {name: t for head in range(self.plan.heads) for name, t in self._tensors(head, head).items()}
        for name, tensor in apart(tensors).items():
            key = re.sub(r"\.[qkv]_proj", ".qkv_proj", name) if self.plan.layout.joined else name
            served.setdefault(key, []).append(tensor)
        return served

    def _tensors(self, head: int, place: int) -> dict[str, Tensor]:
        """The memory of a head's weights, under the names of the head in this `place` of a checkpoint."""
        layout, block, parts = self.plan.layout, self.blocks[head], self.around[head % len(self.around)]
        layer, around = (self.plan.prefix(pattern, place) for pattern in (layout.layer, layout.around))
        tensors = {layer + name: tensor for name, tensor in (*block.named_parameters(), *block.named_buffers())}
        for part, name in zip(PARTS, layout.parts, strict=True):
            tensors[f"{around}{name}.weight"] = parts.get_parameter(f"{part}.weight")
        return {name: tensor.detach() for name, tensor in tensors.items()}


def _attend(cache: list[Pair], chains: Chains, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The first call with a cache is for every row of the batch, and the later ones for the chains alone."""
    cache.append((key, value))
    if len(query) == len(chains.rows):
        return attend(query, cache[0], cache[1:], chains)
    return torch.zeros_like(query).index_copy(0, chains.rows, attend(query[chains.rows], cache[0], [], chains))


def _files(target: TargetParts) -> Weights:
    assert target.files, "an MTP head is made from the target's files"
    return target.files


def _text(config: Config) -> Config:
    return config.get("text_config") or config


def _count(config: Config) -> int | None:
    """The heads in a folder, if it is an MTP draft."""
    layout = MIMO if config.get("architectures") == [MIMO_MODEL] else SHIPPING.get(str(config.get("model_type")))
    count = layout and _text(config).get(layout.count)
    return count if isinstance(count, int) and 0 < count <= 16 else None


def _plan(config: Config, target: TargetParts) -> Plan:
    return plan_heads(_files(target).config(), _files(target).names, _count(config))
