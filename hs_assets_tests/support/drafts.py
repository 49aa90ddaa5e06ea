from dataclasses import replace

import numpy as np
import torch
from transformers import LlamaConfig

from hs_assets.drafts.checkpoint_io import new_draft
from hs_assets.drafts.layers.blocks import all_blocks
from hs_assets.drafts.layers.rollout import find_rollouts
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import Head, TargetParts
from hs_assets_tests.support.served_eagle3 import ServedEagle3
from hs_assets_tests.support.tiny import SIZES, VOCABULARY

CPU = torch.device("cpu")


MASKS = ["00011111", "0011100011111", "000", "011111000"]


def make_batch(masks=MASKS, seed=0):
    generator, mask = torch.Generator().manual_seed(seed), np.array([c == "1" for c in "".join(masks)])
    ids = torch.randint(VOCABULARY, mask.shape, generator=generator).int().numpy()
    states = torch.randn(len(mask), 4, 64, generator=generator) * torch.linspace(0.1, 3, 64)
    return Batch(np.array(list(map(len, masks))), ids, mask, states)


def make_draft(steps=3, **keys):
    torch.manual_seed(0)
    config = LlamaConfig(**SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2})
    target = TargetParts(config, torch.randn(VOCABULARY, 64), Head(torch.randn(VOCABULARY, 64) / 4))
    settings = DraftSettings(steps=steps, **keys)
    vocabulary = torch.arange(VOCABULARY) if settings.method.needs_full_vocabulary else torch.arange(1, VOCABULARY, 4)
    draft = new_draft(target, settings, [1, 3, 4], vocabulary)
    draft.calibrate(make_batch(), warm=False)
    for name, parameter in draft.named_parameters():
        parameter.data *= 1 + 0.3 * torch.randn_like(parameter) if "norm" in name else 2
    return draft, target


@torch.no_grad()
def logits_of(draft, batch):
    rollouts = find_rollouts(batch, draft.steps, CPU)
    return rollouts, torch.stack([draft.head(output) for output in draft.unroll(batch, rollouts)], 1)


@torch.no_grad()
def block_logits_of(draft, batch):
    blocks = all_blocks(batch, draft.steps)
    return blocks, sum(hidden @ head.T for hidden, head in draft.logit_terms(batch, blocks))


def served_steps(draft, target, batch):
    """For each drafted token: its row in the batch, its step, and a server's logits for it."""
    server = ServedEagle3(draft.config, draft.export(), target.embedding)
    for start, length in zip(np.cumsum(batch.lengths) - batch.lengths, batch.lengths, strict=True):
        ids, mask, states = (x[start : start + length] for x in (batch.input_ids, batch.loss_mask, batch.states))
        for row in range(length):
            steps = sum(row + 2 + k < length and mask[row + 1 : row + 3 + k].all() for k in range(draft.steps))
            read = states[:, :-1] if draft.layers else states[:, -1:]
            for step, logits in enumerate(server.draft(read, ids, row, steps) if steps else ()):
                yield start + row, step, logits


# The gradient of DSpark's own loss jumps where the draft's probability crosses the target's, at any small rounding.
FLOAT8_DRAFTS = [{}, {"type": "dspark", "depth": 1, "loss": "kl"}]


def assert_float8_is_close(device, **keys):
    batch, results = make_batch(), []
    for float8 in (False, True):
        draft = make_draft(**keys)[0].to(device, torch.bfloat16)
        if float8:
            draft.train_in_float8()
        loss = draft.loss(replace(batch, states=batch.states.to(device, torch.bfloat16)), 0)
        results.append([loss.detach(), *torch.autograd.grad(loss, list(draft.parameters()))])
    pairs = [(plain.float(), small.float()) for plain, small in zip(*results, strict=True) if plain.any()]
    errors = [float((small - plain).norm() / plain.norm()) for plain, small in pairs]
    assert errors[0] < 0.01
    assert 0.01 < max(errors[1:]) < 0.25
