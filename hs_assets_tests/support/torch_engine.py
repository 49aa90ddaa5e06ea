import numpy as np
import torch
import transformers

from hs_assets_tests.support.tiny import SIZES, VOCABULARY

SMALL = SIZES | {"num_hidden_layers": 4}


FAMILIES = {  # and whether it packs
    "llama": (lambda: transformers.LlamaConfig(**SMALL), True),
    "qwen3": (lambda: transformers.Qwen3Config(**SMALL), True),
    "sliding window": (lambda: transformers.MistralConfig(**SMALL, sliding_window=8), True),
    "soft cap": (lambda: transformers.Gemma2Config(**SMALL, sliding_window=8, attn_logit_softcapping=1.0), False),
    "convolutions": (lambda: transformers.Lfm2Config(**SMALL, full_attn_idxs=[1, 3]), False),
}


def samples(*lengths, seed=0):
    return [np.random.default_rng([seed, n]).integers(VOCABULARY, size=n) for n in lengths]


@torch.no_grad()
def one_at_a_time(model, batch):
    """transformers' hidden states after each layer. Its last is after the final norm."""
    model.set_attn_implementation("eager")
    outputs = (model(torch.tensor(ids, device=model.device)[None], output_hidden_states=True) for ids in batch)
    return torch.cat([torch.stack(output.hidden_states[1:], 2)[0] for output in outputs])
