"""The peers' ways through the job of `benchmarks.job`: python -m benchmarks.job_peers STAGE FOLDER

Answers come from `vllm.LLM.generate`, states from ModelOpt's method, and training from speculators. Two things favour
the peers: the trainer's batch is on the GPU already, so it reads no states, and nothing evaluates the draft.
"""

import json
import shutil
import sys
import time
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
Work = tuple[float, int]  # a stage's seconds without its start-up, and its tokens
STEP_TOKENS = 8192  # in the batch of `baselines.speculators_eagle3`


def generate(folder: Path, recipe: Recipe, target: Target) -> Work:
    tokenizer, longest = target.load(AutoTokenizer), recipe.tokens.max_length
    with open(recipe.locate(recipe.datasets["prompts"].path)) as lines:
        chats = [json.loads(line)["messages"] for line in lines]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts if len(prompt) < longest]
    ends = [tokenizer.eos_token_id or tokenizer.convert_tokens_to_ids("<end>")]
    sampling = import_vllm().SamplingParams(
        temperature=recipe.answers.temperature,
        top_p=recipe.answers.top_p,
        max_tokens=recipe.answers.max_tokens or longest,
        stop_token_ids=ends,
        detokenize=False,
    )
    llm = start_vllm(target, "auto", longest, {}, "the baseline's arguments")
    began = time.perf_counter()
    outputs = llm.generate(requests, sampling, use_tqdm=False)
    pairs = [(output.prompt_token_ids, list(output.outputs[0].token_ids)) for output in outputs]
    (folder / CONVERSATIONS).write_text(json.dumps(pairs))
    return time.perf_counter() - began, sum(len(answer) for _, answer in pairs)


def capture(folder: Path, recipe: Recipe, target: Target) -> Work:
    samples = []
    for row, (prompt, answer) in enumerate(json.loads((folder / CONVERSATIONS).read_text())):
        mask = np.repeat(np.int8([0, 1]), [len(prompt), len(answer)])
        samples.append(StoredSample(row=row, id=str(row), split=0, input_ids=np.int32(prompt + answer), loss_mask=mask))
    layers = layer_ids("eagle", target.pin.num_layers)
    llm = vllm_baselines.start_with_example_connector(target, layers, recipe.tokens.max_length, folder / "staged")
    seconds = 0.0
    for start in range(0, len(samples), vllm_baselines.ROWS_AT_ONCE):
        began = time.perf_counter()
        vllm_baselines.capture_as_modelopt(llm, samples[start : start + vllm_baselines.ROWS_AT_ONCE], folder / "saved")
        seconds += time.perf_counter() - began
        shutil.rmtree(folder / "saved")  # to spare the disk
    return seconds, sum(len(sample.input_ids) for sample in samples)


def train(folder: Path, recipe: Recipe, target: Target) -> Work:
    tokens = sum(len(prompt) + len(answer) for prompt, answer in json.loads((folder / CONVERSATIONS).read_text()))
    steps = max(1, round(recipe.draft.epochs * (1 - recipe.evaluation.validation_share) * tokens / STEP_TOKENS))
    step = baselines.speculators_eagle3(target.load(AutoConfig))("muon")
    baselines.timed(step, 2)  # which compile
    return steps * baselines.timed(step, steps), steps * STEP_TOKENS


STAGES = {"answers": generate, "states": capture, "draft": train}

if __name__ == "__main__":
    stage, place = sys.argv[1], Path(sys.argv[2])
    job = load_recipe(place / "job.yaml")
    work, token_count = STAGES[stage](place, job, pin_target(job, Store(str(place / "peers-store"))))
    (place / f"peers-{stage}.json").write_text(json.dumps({"work": work, "tokens": token_count}))
