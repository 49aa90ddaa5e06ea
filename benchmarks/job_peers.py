"""The peers' ways through the job of `benchmarks.job`: python -m benchmarks.job_peers STEP FOLDER

Answers come from `vllm.LLM.generate`, states from ModelOpt's method, and training from speculators. Two things favour
the peers: the trainer's batch is on the GPU already, so it reads no states, and nothing evaluates the draft.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from benchmarks import baselines, vllm_baselines
from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.engines.vllm.runtime import start_vllm
from hs_assets.recipe import Recipe, load_recipe
from hs_assets.states.layers import layer_ids
from hs_assets.store.store import Store
from hs_assets.target.pin import Target, pin_target
from hs_assets.tokens.chunks import StoredSample

CONVERSATIONS = "peers-conversations.json"  # the token ids of each prompt and of its answer
STEP_TOKENS = 8192  # in the batch of `baselines.speculators_eagle3`


def generate(folder: Path, recipe: Recipe, target: Target) -> None:
    tokenizer, longest = target.load(AutoTokenizer), recipe.tokens.max_length
    with open(recipe.locate(recipe.datasets["prompts"].path)) as lines:
        chats = [json.loads(line)["messages"] for line in lines]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts if len(prompt) < longest]
    ends = [tokenizer.eos_token_id or tokenizer.convert_tokens_to_ids("<end>")]
    sampling = import_vllm().SamplingParams(
        temperature=recipe.answers.temperature, top_p=recipe.answers.top_p, max_tokens=longest, stop_token_ids=ends
    )
    llm = start_vllm(target, "auto", longest, {}, "the baseline's arguments")
    outputs = llm.generate(requests, sampling, use_tqdm=False)
    pairs = [(output.prompt_token_ids, list(output.outputs[0].token_ids)) for output in outputs]
    (folder / CONVERSATIONS).write_text(json.dumps(pairs))


def capture(folder: Path, recipe: Recipe, target: Target) -> None:
    samples = []
    for row, (prompt, answer) in enumerate(json.loads((folder / CONVERSATIONS).read_text())):
        mask = np.repeat(np.int8([0, 1]), [len(prompt), len(answer)])
        samples.append(StoredSample(row=row, id=str(row), split=0, input_ids=np.int32(prompt + answer), loss_mask=mask))
    layers = layer_ids("eagle", target.pin.num_layers)
    llm = vllm_baselines.start_with_example_connector(target, layers, recipe.tokens.max_length, folder / "staged")
    for start in range(0, len(samples), vllm_baselines.ROWS_AT_ONCE):
        vllm_baselines.capture_as_modelopt(llm, samples[start : start + vllm_baselines.ROWS_AT_ONCE], folder / "saved")
        shutil.rmtree(folder / "saved")  # to spare the disk


def train(folder: Path, recipe: Recipe, target: Target) -> None:
    tokens = sum(len(prompt) + len(answer) for prompt, answer in json.loads((folder / CONVERSATIONS).read_text()))
    step = baselines.speculators_eagle3(target.load(AutoConfig))("muon")
    baselines.timed(step, round(recipe.draft.epochs * tokens / STEP_TOKENS))


STEPS = {"generate": generate, "capture": capture, "train": train}

if __name__ == "__main__":
    place = Path(sys.argv[2])
    job = load_recipe(place / "job.yaml")
    STEPS[sys.argv[1]](place, job, pin_target(job, Store(str(place / "peers-store"))))
