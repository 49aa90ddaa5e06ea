"""Targets with real shapes and random weights, and chunks of random tokens with realistic lengths."""

import json
import shutil
from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config, Qwen3MoeConfig

from hs_assets.drafts.checkpoint_io import new_draft
from hs_assets.drafts.vocabulary import DEFAULT_SIZE
from hs_assets.recipe.draft import DraftSettings
from hs_assets.recipe.states import StateSettings
from hs_assets.registry.versions import DraftSpec, PinnedChunk
from hs_assets.states.layers import layer_ids
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.specs import StateSpec, TokenSpec, states_artifact, tokens_artifact
from hs_assets.store.store import Store
from hs_assets.target.weights import TargetParts
from hs_assets.tokens.chunks import StoredSample, write_samples
from hs_assets.utils.device import default_device

ANSWER_SHARE = 0.75
MEAN_ANSWER_TOKENS = 750
FLOAT8_BLOCK = 128
LOGIT_DEVIATION = 6.4  # a random head's distribution is nearly flat, which makes top_p cost more than a trained one's
MARKERS = ["<user>", "<assistant>", "<end>"]  # the first ids of the vocabulary
TEMPLATE = (
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
_TINY = {"vocab_size": 1024, "hidden_size": 64, "num_hidden_layers": 8, "num_attention_heads": 2, "head_dim": 32}
SHAPES: dict[str, Any] = {
    "qwen3-8b": Qwen3Config(
        **_QWEN3, hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8
    ),
    "qwen3-30b-a3b": Qwen3MoeConfig(
        **_QWEN3, hidden_size=2048, moe_intermediate_size=768, num_hidden_layers=48, num_key_value_heads=4
    ),
    "tiny": Qwen3Config(**_TINY, intermediate_size=128, num_key_value_heads=1),
}


def random_model(config: Any) -> Any:
    torch.manual_seed(0)
    with default_device():
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def save_random_target(config: Any, folder: Path) -> None:
    """Save a random chat model whose answers have geometric lengths, and a tokenizer with a word for each id."""
    model = random_model(config)
    model.model.embed_tokens.weight.normal_()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(0.01)  # so that the chance of ending does not depend on what came before
        layer.mlp.down_proj.weight.mul_(0.03)  # or rounding would grow from layer to layer, unlike in a trained model
    head = model.lm_head.weight
    head.mul_(LOGIT_DEVIATION / head.float().norm(dim=1).mean())
    end = MARKERS.index("<end>")
    tokens = torch.randint(config.vocab_size, (32, 8, 256), device=model.device)
    states = torch.cat([model.model(batch).last_hidden_state.flatten(0, 1) for batch in tokens])
    others = torch.cat([(part @ head.T).float().logsumexp(1) for part in states.split(1024)])
    ratios = (states @ head[end]).float() / others
    head[end] /= ratios.quantile(1 - 1 / MEAN_ANSWER_TOKENS)  # the end wins at that share of the steps
    model.save_pretrained(folder, max_shard_size="4GB")

    words = [*MARKERS, *(f"w{token}" for token in range(len(MARKERS), config.vocab_size))]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token=words[-1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(MARKERS)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE)
    wrapped.save_pretrained(folder)


def save_in_float8(source: Path, folder: Path) -> None:
    """Save a model with its layers in float8 and a scale for each block, as Qwen's and DeepSeek's checkpoints are."""
    if folder != source:
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {}
    for file in source.glob("*.safetensors"):
        tensors |= load_file(file)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name].to(default_device()).float()
        blocks = weight.unflatten(1, (-1, FLOAT8_BLOCK)).unflatten(0, (-1, FLOAT8_BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        tensors[name] = (blocks / scales).view(weight.shape).to(torch.float8_e4m3fn).cpu()
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous().cpu()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [FLOAT8_BLOCK] * 2}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))


def save_random_draft(target: TargetParts, folder: Path) -> None:
    """Save an EAGLE3 draft of the default size, untrained."""
    layers = layer_ids("eagle", target.config.num_hidden_layers)
    vocabulary = torch.arange(min(DEFAULT_SIZE, len(target.embedding)))
    with default_device():
        draft = new_draft(target, DraftSettings(), layers, vocabulary).bfloat16()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(draft.config | {"dtype": "bfloat16"}))
    save_file({name: tensor.cpu().clone() for name, tensor in draft.export().items()}, folder / "model.safetensors")


def mixed_lengths(count: int, seed: int = 0) -> np.ndarray:
    """Log-normal, with a mean of about 1,000."""
    return np.random.default_rng(seed).lognormal(6.6, 0.8, count).clip(32, 4096).astype(int)


def random_samples(lengths: Iterable[int], vocabulary: int, seed: int = 0) -> list[StoredSample]:
    rng = np.random.default_rng(seed)
    return [
        StoredSample(
            row=row,
            id=str(row),
            split=rng.random(),
            input_ids=rng.integers(vocabulary, size=length, dtype=np.int32),
            loss_mask=(np.arange(length) >= length * (1 - ANSWER_SHARE)).astype(np.int8),
        )
        for row, length in enumerate(lengths)
    ]


def capture_flops(config: Any, lengths: np.ndarray) -> float:
    """Of the matrix products that a forward pass needs, causal attention included."""
    queries, keys = (n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads))
    routed = getattr(config, "num_experts_per_tok", 0) * getattr(config, "moe_intermediate_size", 0)
    weights = config.hidden_size * (2 * queries + 2 * keys + 3 * (routed or config.intermediate_size))
    return config.num_hidden_layers * float(2 * weights * lengths.sum() + 2 * queries * (lengths**2.0).sum())


def store_tokens(
    store: Store, name: str, config: Any, chunks: list[list[StoredSample]], codec: str | None = None, **draft: Any
) -> DraftSpec:
    """Commit the chunks as the tokens stage would, and return the inputs of a draft over them."""
    tokens = TokenSpec(tokenizer=name, chat_template=None, template_options={}, today=date.min, max_length=32768)
    states = StateSpec(
        tokens=tokens.fingerprint,
        weights=name,
        dtype="bfloat16",
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        layers=layer_ids("eagle", config.num_hidden_layers),
        codec=codec or StateSettings().codec,
    )
    pinned = [
        PinnedChunk(key=f"{n:06d}", digest=fingerprint(n), rows=len(samples), absent=[])
        for n, samples in enumerate(chunks)
    ]
    for chunk, samples in zip(pinned, chunks, strict=True):
        if not (artifact := tokens_artifact(store, tokens, chunk.digest)).committed():
            with Writer(artifact) as writer:
                writer.commit(**write_samples(writer, samples))
    return DraftSpec(
        tokens=tokens, states=states, chunks=pinned, settings=DraftSettings(**draft), validation_share=0.02
    )


def capture_pairs(store: Store, inputs: DraftSpec) -> list[tuple[Artifact, Artifact]]:
    return [
        (tokens_artifact(store, inputs.tokens, chunk.digest), states_artifact(store, inputs.states, chunk.digest))
        for chunk in inputs.chunks
    ]
