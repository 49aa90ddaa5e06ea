"""What the product is measured against: the card's limit, ModelOpt's way of capturing, and speculators' step."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, Qwen3Config

from benchmarks.peer_training import import_peer, optimizers_of
from benchmarks.workload import ANSWER_SHARE
from hs_assets.tokens.chunks import StoredSample
from hs_assets.utils.device import default_device


def timed(work: Callable[[], Any], times: int = 1) -> float:
    """Seconds for one call."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(times):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / times


def matmul_rate() -> float:
    """bfloat16 FLOP/s over several seconds, by when the card is at its power limit."""
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    timed(lambda: matrix @ matrix, 5)
    return 2 * 8192**3 / timed(lambda: matrix @ matrix, 3000)


@torch.inference_mode()
def capture_one_at_a_time(decoder: Any, samples: list[StoredSample], layers: list[int], folder: Path) -> None:
    """A forward pass and a `torch.save` for each conversation, synced at the end."""
    folder.mkdir()
    for sample in samples:
        ids = torch.tensor(sample.input_ids, dtype=torch.long)
        states = decoder(input_ids=ids[None].cuda(), output_hidden_states=True).hidden_states
        aux = torch.cat([states[layer + 1][0].cpu() for layer in layers], -1)
        torch.save(
            {"input_ids": ids, "hidden_states": states[-1][0].cpu(), "aux_hidden_states": aux}, folder / sample.id
        )
    os.sync()


def speculators_eagle3(config: Any) -> Callable[[str], Callable[[], None]]:
    """speculators 0.9.0's EAGLE3 with its fused KL loss and a trained head of 32,000 rows."""
    peer, norms = import_peer(), dict.fromkeys(("norm_before_residual", "norm_before_fc", "norm_output"), True)
    keys = {"transformer_layer_config": _layers(LlamaConfig, config, 1), "draft_vocab_size": 32000, **norms}
    with default_device():
        model = peer.Eagle3DraftModel(peer.Eagle3SpeculatorConfig(**keys))
    model.lm_head.requires_grad_(True)
    return _stepper(model, config, 3, "kl_div", ttt_steps=3)


def speculators_dflash(config: Any, anchors: int) -> Callable[[str], Callable[[], None]]:
    """Its DFlash as it comes: five layers, blocks of 16, the whole vocabulary, and D-PACE on a fused loss."""
    models = import_peer().models
    keys = {"draft_vocab_size": config.vocab_size, "aux_hidden_state_layer_ids": [1, 2, 3, 4, 5], "mask_token_id": 0}
    with default_device():
        layers = _layers(Qwen3Config, config, 5)
        model = models.DFlashDraftModel(
            models.DFlashSpeculatorConfig(transformer_layer_config=layers, block_size=16, **keys)
        )
    return _stepper(model, config, 5, "ce", max_anchors=anchors, per_position_loss_weight="dpace")


def _layers(kind: Any, config: Any, count: int) -> Any:
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
    layers = kind(**{name: getattr(config, name) for name in sizes}, num_hidden_layers=count)
    layers._attn_implementation = "simple_flex_attention" if torch.cuda.is_available() else "sdpa"
    return layers


def _stepper(model: Any, config: Any, states: int, loss: str, **options: Any) -> Callable[[str], Callable[[], None]]:
    """Given an optimizer's name, a step on a batch of eight conversations that stays on the GPU."""
    device, tokens, length = default_device(), 8192, 1024
    with device:
        place = torch.arange(tokens)[None] % length
        batch = {
            "input_ids": torch.randint(config.vocab_size, (1, tokens)),
            "hidden_states": torch.randn(1, tokens, states * config.hidden_size, dtype=torch.bfloat16),
            "verifier_last_hidden_states": torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16),
            "document_ids": (place == 0).cumsum(1) - 1,
            "position_ids": place + 1,
            "loss_mask": place >= length * (1 - ANSWER_SHARE),
        }
    for borrowed in (model.embed_tokens, model.lm_head, model.verifier_lm_head):
        torch.nn.init.normal_(borrowed.weight, std=0.02)
    model.to(device).train()
    options["loss_config"] = import_peer().losses.resolve_loss_config(
        loss, "eager" if device.type == "cpu" else "fused"
    )

    def with_optimizer(kind: str) -> Callable[[], None]:
        optimizers = optimizers_of(model, kind, 1e-4)

        def step() -> None:
            with torch.autocast(device.type, torch.bfloat16):
                value = model(**batch, **options)[1]
            value.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()

        return step

    return with_optimizer
