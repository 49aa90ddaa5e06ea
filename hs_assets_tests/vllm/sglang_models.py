"""SGLang's own parser, config readers and models, run on the CPU from a serving line.

Its kernels are its own plain torch versions. The attention back end and the process groups are stood in for, and
the loops that its workers run around the models are written here.
"""

import importlib
import shlex
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.arg_groups.speculative_hook import handle_speculative_decoding
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import resolve_spec_aux_hidden_state_config
from sglang.srt.models import dflash, dspark, llama, llama_eagle3
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish, reset_context
from sglang.srt.server_args import ServerArgs, prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

MODELS = {model.__name__: model for module in (llama, llama_eagle3, dflash, dspark) for model in module.EntryClass}
WINDOW = "speculative_draft_window_size"
SPECULATIVE = (
    "speculative_algorithm",
    "speculative_draft_model_path",
    "speculative_num_steps",
    "speculative_eagle_topk",
    "speculative_num_draft_tokens",
)
ONE_RANK = SimpleNamespace(world_size=1, rank_in_group=0, is_first_rank=True, is_last_rank=True)


class PlainAttention:
    """An attention back end for one request, which keeps each layer's keys and values."""

    def __init__(self):
        self.cache = {}

    def store(self, layer, keys, values):
        new = [tensor.reshape(len(tensor), layer.tp_k_head_num, -1) for tensor in (keys, values)]
        old = self.cache.get(layer, [tensor[:0] for tensor in new])
        self.cache[layer] = [torch.cat(pair) for pair in zip(old, new, strict=True)]

    def forward(self, queries, keys, values, layer, batch, save_kv_cache):
        self.store(layer, keys, values)
        heads = [queries.reshape(len(queries), layer.tp_q_head_num, -1), *self.cache[layer]]
        seen = torch.ones(len(queries), len(heads[1]), dtype=torch.bool)
        if layer.attn_type == AttentionType.DECODER:
            seen = seen.tril(len(heads[1]) - len(queries))
        if layer.sliding_window_size > -1:  # FlashAttention's count of earlier tokens
            seen = seen.triu(len(heads[1]) - len(queries) - layer.sliding_window_size)
        heads = [tensor.transpose(0, 1) for tensor in heads]
        attended = F.scaled_dot_product_attention(*heads, seen, scale=layer.scaling, enable_gqa=True)
        return attended.transpose(0, 1).flatten(1)


def arguments(line):
    """Return what SGLang makes of a serving line, after its own checks of the speculative options."""
    words = shlex.split(line)
    assert words[:2] == ["sglang", "serve"]
    reset_context()
    parsed = prepare_server_args([*words[2:], "--device", "cuda"])
    handle_speculative_decoding(parsed)
    names = ("model_path", "host", "revision", "dtype", "trust_remote_code", "chat_template", "tp_size")
    names += ("default_chat_template_kwargs", *SPECULATIVE)
    names += tuple(name for name in ("mem_fraction_static", WINDOW) if f"--{name.replace('_', '-')}" in words)
    return {name: getattr(resolved_view(parsed), name) for name in names}


@torch.no_grad()
def drafted_logits(line, ids, row):
    """Return each drafted token's logits, and the tokens that they score, once the target has read tokens 0 to `row`.

    The states come from SGLang's own Llama. Each step is told the true token before it.
    """
    options, server = _publish(line)
    target, draft = (_load(server, options[key]) for key in ("model_path", "speculative_draft_model_path"))
    _choose_layers(server, options["model_path"], target)
    with _request():
        _, states = target.model(ids[: row + 1], torch.arange(row + 1), _batch(ids[: row + 1]))
    states = torch.cat(list(states), -1)
    steps = options["speculative_num_draft_tokens"] - 1
    with _request() as attention:
        if options["speculative_algorithm"] == "EAGLE3":
            return _draft_chain(target, draft, states, ids[1:], steps), draft.hot_token_id
        return _draft_block(target, draft, states, ids[row + 1 :], steps, attention), None


def captured_inputs(line, module, name):
    """Return the layers whose inputs a target of SGLang's class `name` captures for the line's draft."""
    options, server = _publish(line)
    model = getattr(importlib.import_module(f"sglang.srt.models.{module}"), name)
    target = SimpleNamespace(pp_group=ONE_RANK, model=SimpleNamespace())
    model.set_eagle3_layers_to_capture(
        target, _layer_config(server, options["model_path"]).eagle_aux_hidden_state_layer_ids
    )
    return sorted(target.model.layers_to_capture)


def _draft_chain(target, draft, states, next_ids, steps):
    draft.set_embed(target.get_embed_and_head()[0])
    positions, logits = torch.arange(len(states)), []
    for _ in range(steps):
        batch = _batch(next_ids[positions], spec_info=SimpleNamespace(hidden_states=states))
        output, [states] = draft.model(batch.input_ids, positions, batch)
        logits.append(draft.lm_head.weight[: draft.config.draft_vocab_size] @ output[-1])
        states, positions = states[-1:], positions[-1:] + 1
    return torch.stack(logits)


def _draft_block(target, draft, states, ids, steps, attention):
    context, positions = draft.project_target_hidden(states), torch.arange(len(states))
    for layer in draft.layers:
        keys, values = layer.self_attn.kv_proj_only(context)
        keys = layer.self_attn.apply_k_rope(positions, layer.self_attn.apply_k_norm(keys))
        attention.store(layer.self_attn.attn, keys, values)
    slots = steps if getattr(draft, "sample_from_anchor", False) else steps + 1
    block = torch.tensor([ids[0], *[draft.draft_config.mask_token_id] * (slots - 1)])
    output = draft(block, len(states) + torch.arange(slots), _batch(block), target.get_input_embeddings()(block))
    logits = output.hidden_states[-steps:] @ target.lm_head.weight[: target.config.vocab_size].T
    if hasattr(draft, "markov_head"):
        logits += draft.markov_head.step_bias(ids[:steps], hidden_states=None, state=None)[0]
    return logits


def _publish(line):
    """Set SGLang up as one rank of the line's server. It skips its search for hardware if the model is "dummy"."""
    options = arguments(line)
    speculative = {key: options.get(key) for key in (*SPECULATIVE, WINDOW)}
    server = ServerArgs(model_path="dummy", device="cpu", dtype="float32", **speculative)
    publish(server, role="test", ranks=SpawnRanks(world_rank=0))
    get_parallel().override_permanently(tp_group=ONE_RANK, attn_tp_group=ONE_RANK, pp_group=ONE_RANK)
    return options, server


def _load(server, folder):
    config = ModelConfig.from_server_args(server, folder, is_draft_model=folder == server.speculative_draft_model_path)
    model = MODELS[config.hf_config.architectures[0]](config.hf_config)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)  # so that a tensor that SGLang passes over shows
    model.load_weights(load_file(f"{folder}/model.safetensors").items())
    return model


def _layer_config(server, target_folder):
    return resolve_spec_aux_hidden_state_config(
        server_args=server,
        model_config=ModelConfig.from_server_args(server, target_folder),
        spec_algorithm=SpeculativeAlgorithm.from_string(server.speculative_algorithm),
        is_draft_worker=False,
    )


def _choose_layers(server, target_folder, target):
    config = _layer_config(server, target_folder)
    if config.eagle_use_aux_hidden_state:
        target.set_eagle3_layers_to_capture(config.eagle_aux_hidden_state_layer_ids)
    else:
        target.set_dflash_layers_to_capture(config.dflash_target_layer_ids)


@contextmanager
def _request():
    with forward_context(ForwardContext(attn_backend=(attention := PlainAttention()))):
        yield attention


def _batch(ids, **fields):
    return ForwardBatch(ForwardMode.DECODE, 1, ids, None, None, None, len(ids), **fields)
