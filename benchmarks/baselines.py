"""What the product is measured against: the card's limit, ModelOpt's way of capturing, and speculators' step."""

import os
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig

from benchmarks.workload import ANSWER_SHARE
from hs_assets.tokens.chunks import StoredSample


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


def speculators_step(config: Any, tokens: int = 8192, conversations: int = 8) -> Callable[[], None]:
    """One EAGLE3 step of speculators 0.9.0 on a batch that stays on the GPU: fused loss, trained head, AdamW."""
    sys.modules["speculators.train.data"] = types.SimpleNamespace(BatchType=dict)  # its loader needs `datasets`
    from speculators import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.losses import resolve_loss_config
    from speculators.train.optimizers import build_optimizers

    torch._dynamo.config.suppress_errors = True  # parts of its fused loss do not compile
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
    layer = LlamaConfig(
        **{name: getattr(config, name) for name in sizes}, num_hidden_layers=1, max_position_embeddings=tokens
    )
    layer._attn_implementation = "simple_flex_attention"
    norms = dict.fromkeys(("norm_before_residual", "norm_before_fc", "norm_output"), True)
    with torch.device("cuda"):
        model = Eagle3DraftModel(
            Eagle3SpeculatorConfig(transformer_layer_config=layer, draft_vocab_size=32000, **norms)
        )
        place = torch.arange(tokens)[None] % (tokens // conversations)
        batch = {
            "input_ids": torch.randint(config.vocab_size, (1, tokens)),
            "hidden_states": torch.randn(1, tokens, 3 * config.hidden_size, dtype=torch.bfloat16),
            "verifier_last_hidden_states": torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16),
            "document_ids": (place == 0).cumsum(1) - 1,
            "position_ids": place + 1,
            "loss_mask": place >= tokens // conversations * (1 - ANSWER_SHARE),
        }
    for borrowed in (model.embed_tokens, model.lm_head, model.verifier_lm_head):
        torch.nn.init.normal_(borrowed.weight, std=0.02)
    model.lm_head.requires_grad_(True)
    model.cuda().train()
    [optimizer] = build_optimizers(model, types.SimpleNamespace(optimizer="adamw", lr=1e-4, weight_decay=0.01))
    loss = resolve_loss_config("kl_div", "fused")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            value = model(**batch, ttt_steps=3, loss_config=loss)[1]
        model.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step
