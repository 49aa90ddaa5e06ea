"""speculators 0.9.0's EAGLE3 model, losses, optimizers and schedule, fed with our stored states."""

import sys
import types
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention
from transformers import LlamaConfig, get_linear_schedule_with_warmup

from hs_assets.drafts.base import Draft
from hs_assets.drafts.checkpoint_io import from_export
from hs_assets.drafts.sizes import decoder_like, wider_attention
from hs_assets.drafts.vocabulary import choose_vocabulary, vocabulary_tensors
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.states.shards import Batch
from hs_assets.target.weights import read_parts
from hs_assets.training.dataset import DraftDataset, pack
from hs_assets.training.loader import Loader
from hs_assets.utils.device import default_device, fast_dtype, upload
from hs_assets.utils.progress import Progress

NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
DEFAULTS: dict[str, Any] = {  # its own, but for the batch, which suits no small corpus
    "batch_tokens": 8192,
    "learning_rate": 1e-3,
    "optimizer": "muon",
    "weight_decay": 0.1,
    "momentum": 0.95,
    "loss": "kl_div",
    "step_decay": 1.0,
    "warm_up": 0.01,
    "trained_head": False,
    "wider_attention": False,  # the sizes that we give a narrow target's draft, as its --draft-config could
    "norms": ["norm_before_residual", "norm_before_fc", "norm_output"],
}


def import_peer() -> Any:
    sys.modules["speculators.train.data"] = types.SimpleNamespace(BatchType=dict)  # its loader needs more packages
    import speculators.train.optimizers

    torch._dynamo.config.suppress_errors = True  # parts of its fused loss do not compile
    return speculators


def optimizers_of(
    model: Any, optimizer: str, learning_rate: float, weight_decay: float = 0.1, momentum: float = 0.95
) -> list[Any]:
    muon = {"lr": learning_rate, "momentum": momentum, "weight_decay": weight_decay, "ns_steps": 5}
    keys = {f"muon_{key}": value for key, value in muon.items()} | {"muon_adjust_lr_fn": "match_rms_adamw"}
    config = types.SimpleNamespace(optimizer=optimizer, lr=learning_rate, weight_decay=0.01, **keys)
    return import_peer().train.optimizers.build_optimizers(model, config)


def train_peer(
    pipeline: Pipeline,
    keys: dict[str, Any],
    progress: Progress,
    whole_compiled: bool = False,
    loader: Loader | None = None,
) -> Draft:
    """With our vocabulary and our order of samples. Compiled whole it is faster, after minutes for each setting."""
    peer, inputs, target, device = import_peer(), pipeline.inputs(), read_parts(pipeline.target), default_device()
    corpus, dtype, seed, on_gpu = (
        DraftDataset(pipeline.store, inputs, loader),
        fast_dtype(device),
        inputs.settings.seed,
        device.type != "cpu",
    )
    vocabulary = choose_vocabulary(corpus.answer_counts(len(target.embedding)), inputs.settings.vocab_size)
    layer = decoder_like(target.config) | {"vocab_size": len(target.embedding), "num_hidden_layers": 1}
    if keys["wider_attention"]:
        layer |= wider_attention(target.config)
    config = {norm: norm in keys["norms"] for norm in NORMS} | {
        "draft_vocab_size": len(vocabulary),
        "eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in inputs.states.layers],
    }
    shape = LlamaConfig(**layer, attn_implementation="simple_flex_attention" if on_gpu else "sdpa")
    torch.manual_seed(seed)
    model = peer.Eagle3DraftModel(peer.Eagle3SpeculatorConfig(transformer_layer_config=shape, **config))
    model.embed_tokens.weight.data.copy_(target.embedding)
    for head in (model.lm_head, model.verifier_lm_head):
        head.requires_grad_(False).weight.data.copy_(target.head.weight[vocabulary])
    model.lm_head.requires_grad_(keys["trained_head"])
    model.verifier_norm = torch.nn.Identity()  # the stored last state is past it
    model.to(device)
    forward = type(model).forward
    if on_gpu and not whole_compiled:
        forward = forward._torchdynamo_orig_callable
        sys.modules["speculators.models.attention"].flex_attention = torch.compile(flex_attention, dynamic=False)

    size, epochs = keys["batch_tokens"], range(inputs.settings.epochs)
    steps = [step for epoch in epochs for step in pack(corpus.epoch(seed, epoch), corpus.lengths, size)]
    optimizers = optimizers_of(model, keys["optimizer"], keys["learning_rate"], keys["weight_decay"], keys["momentum"])
    rates = [get_linear_schedule_with_warmup(o, int(keys["warm_up"] * len(steps)), len(steps)) for o in optimizers]
    loss = peer.losses.resolve_loss_config(keys["loss"], "fused" if on_gpu else "eager")
    progress.start("draft", sum(int(corpus.lengths[step].sum()) for step in steps), "tokens")
    for batch in corpus.read(steps, device, dtype):
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            tensors = _shifted(batch, size if on_gpu else None)
            value = forward(model, **tensors, ttt_steps=3, ttt_step_loss_decay=keys["step_decay"], loss_config=loss)[1]
        model.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for stepper in (*optimizers, *rates):
            stepper.step()
        progress.advance(len(batch.input_ids))

    tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items() if name not in ("d2t", "t2d")}
    config |= {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": layer | {"model_type": "llama"},
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": pipeline.target.model},
        },
    }
    return from_export(config, tensors | vocabulary_tensors(vocabulary, len(target.embedding)), target, "peer", None)


def _shifted(batch: Batch, size: int | None) -> dict[str, torch.Tensor]:
    """Each state beside the next token, padded to `size` as its loader pads."""
    device, samples = batch.states.device, np.arange(len(batch.lengths)).repeat(batch.lengths)
    rows = np.flatnonzero(np.diff(samples, prepend=-1) == 0)
    spare = (size or len(rows)) - len(rows)
    numbers = {
        "input_ids": batch.input_ids[rows].astype(np.int64),
        "loss_mask": batch.loss_mask[rows],
        "position_ids": rows - (np.cumsum(batch.lengths) - batch.lengths)[samples[rows]],
    }
    tensors = {name: upload(np.pad(array, (0, spare)), device) for name, array in numbers.items()}
    tensors["document_ids"] = upload(np.pad(samples[rows], (0, spare), constant_values=-1), device)
    on_device = upload(rows, device)
    tensors["hidden_states"] = F.pad(batch.states[on_device - 1, :-1].flatten(1), (0, 0, 0, spare))
    tensors["verifier_last_hidden_states"] = F.pad(batch.states[on_device, -1], (0, 0, 0, spare))
    return {name: tensor[None] for name, tensor in tensors.items()}
