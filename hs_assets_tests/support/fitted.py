"""A draft that has learnt the tiny target's greedy answers to a few prompts, and altered copies of it."""

import json
import shutil

from safetensors.torch import load_file, save_file

from hs_assets.drafts.eagle3 import NORMS
from hs_assets_tests.support.endpoint import questions

ANSWER_TOKENS = 32


def write_recipes(project, engine, **evaluation):
    """`demo` trains the draft. `seen` measures on the very prompts that it learnt, so that much is accepted."""
    project.data([row | {"category": ("even", "odd")[n % 2]} for n, row in enumerate(questions(0, 16))])
    shared = {
        "answers": {"regenerate": True, "temperature": 0, "max_tokens": ANSWER_TOKENS, "engine": engine},
        "tokens": {"max_length": 128},
        "states": {"engine": engine},
        "draft": {"epochs": 50, "batch_tokens": 256, "vocab_size": 384, "learning_rate": 0.006},
    }
    evaluation = {"max_tokens": ANSWER_TOKENS, **evaluation}
    project.recipe(**shared, evaluation=evaluation | {"validation_share": 0.25})
    project.recipe("seen", **shared, evaluation=evaluation | {"prompts": "data.jsonl"})


def altered(folder, copy, without=None, theta=None, speculators=False):
    shutil.copytree(folder, copy)
    config, tensors = json.loads((copy / "config.json").read_text()), load_file(f"{folder}/model.safetensors")
    if theta:
        config |= {"rope_theta": theta, "rope_parameters": {"rope_type": "default", "rope_theta": theta}}
    if speculators:
        own = ("draft_vocab_size", "eagle_aux_hidden_state_layer_ids", *NORMS)
        layer = {k: v for k, v in config.items() if k not in (*own, "architectures", "eagle_config")}
        proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
        config = {key: config[key] for key in own} | {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": layer,
            "speculators_config": {"proposal_methods": [proposal], "verifier": {"name_or_path": "tiny"}},
        }
    (copy / "config.json").write_text(json.dumps(config))
    save_file({name: tensor for name, tensor in tensors.items() if name != without}, copy / "model.safetensors")
    return copy
