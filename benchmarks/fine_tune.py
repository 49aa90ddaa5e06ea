"""Fine-tune a target with LoRA, and compare an adapted draft with one that is trained from scratch for the fine-tune.

    python -m benchmarks.fine_tune --model HuggingFaceTB/SmolLM2-135M-Instruct --data ../shared/data

`--data` holds `generated/*.jsonl.gz`, with the model's own answers, and `prompts/`. Each result is printed as a line of
JSON when it is known. The two arms run side by side, each with its own store, and both regenerate the answers:

- scratch: a new recipe for the adapter.
- adapted: a recipe whose draft for the base model is released, with `target.model` then changed to the adapter.

To save starts of vLLM, the arms stop after training, so the adaptation has only its first round, and no gate. For each
stage, `seconds` is all its time, and `working_seconds` leaves out loading the target and compiling.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests
import yaml

from benchmarks.servers.processes import free_port
from benchmarks.servers.vllm_server import vllm_server
from hs_assets.stages.compile_cache import TORCH_VARIABLES
from hs_assets.utils.progress import Progress

ARM_STAGES = ("answers", "tokens", "states", "draft")
GPU_STAGES = ("answers", "states", "draft")
# The fine-tune learns the style of these files' answers, none of which the model wrote.
TUNING_FILES = ("gsm8k_train.jsonl", "gpteacher_roleplay.json", "gpteacher_codegen.json")
PROMPTS = "prompts/eval/mt_bench_questions.jsonl"


class Stopwatch(Progress):
    """Times a stage from its first finished work to its last."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self.times.clear()  # so that reading the dataset is not counted

    def advance(self, amount: int, note: str = "") -> None:
        self.times.append(time.monotonic())

    @property
    def seconds(self) -> float:
        return self.times[-1] - self.times[0] if self.times else 0.0


def show(options: argparse.Namespace, **row: Any) -> None:
    print(json.dumps({"at": round(time.time() - options.started), **row}), flush=True)


def fine_tune(options: argparse.Namespace) -> None:
    """Save a LoRA adapter in the folder `adapter`."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
    conversations = tuning_conversations(options.data)
    losses = []
    for step in range(options.steps):
        batch = tokenizer.apply_chat_template(
            conversations[16 * step : 16 * (step + 1)],
            padding=True,
            truncation=True,
            max_length=256,
            return_tensors="pt",
        ).to(device)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(batch["input_ids"], batch["attention_mask"], labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.save_pretrained(options.folder / "adapter")
    show(options, fine_tune_steps=options.steps, first_loss=losses[0], last_loss=losses[-1])


def tuning_conversations(data: Path) -> list[list[dict[str, str]]]:
    """Return the conversations to fine-tune on, shuffled."""
    conversations = []
    for name in TUNING_FILES:
        text = (data / "prompts/train" / name).read_text()
        for row in map(json.loads, text.splitlines()) if name.endswith(".jsonl") else json.loads(text):
            prompt = row.get("question") or f"{row['instruction']}\n\n{row.get('input') or ''}".strip()
            answer = row.get("answer") or row.get("response") or ""
            conversations.append([{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}])
    random.Random(0).shuffle(conversations)
    return conversations


def write_rows(options: argparse.Namespace) -> None:
    """Write a random sample of the conversations, from which all three drafts are made."""
    with gzip.open(next((options.data / "generated").glob("*.jsonl.gz")), "rt") as stream:
        sample = random.Random(0).sample(stream.readlines(), options.rows)
    turns = ([{"role": m["role"], "content": m["content"]} for m in json.loads(line)["messages"]] for line in sample)
    (options.folder / "rows.jsonl").write_text("".join(json.dumps({"messages": one}) + "\n" for one in turns))


def open_arm(options: argparse.Namespace, arm: str, is_fine_tuned: bool) -> Any:
    """Write an arm's recipe, make its home that of this process, and return its pipeline."""
    from hs_assets.pipeline.pipeline import Pipeline
    from hs_assets.recipe import load_recipe

    folder = options.folder / arm
    folder.mkdir(exist_ok=True)
    os.environ["HS_ASSETS_HOME"] = str(folder / "home")
    os.environ.pop("HS_ASSETS_STORE", None)
    shared = {"kv_cache_memory_bytes": 2**20 * options.rows, "gpu_memory_utilization": 0.07}  # the arms share a GPU
    recipe = {
        "target": {"model": str(options.folder / "adapter") if is_fine_tuned else options.model},
        "datasets": {"rows": {"path": str(options.folder / "rows.jsonl"), "chunk_rows": options.rows // 8}},
        "answers": {"regenerate": True, "max_tokens": options.max_tokens, "engine_args": shared}
        if is_fine_tuned
        else {},
        "tokens": {"max_length": 1024},
        "states": {"engine": "torch"},
        "evaluation": {
            "prompts": str(options.data / PROMPTS),
            "samples": options.samples,
            "max_tokens": options.max_tokens,
            "engine_args": {"enforce_eager": True},  # nothing is timed, and it starts sooner
        },
    }
    (folder / "demo.yaml").write_text(yaml.safe_dump(recipe))
    return Pipeline(load_recipe(folder / "demo.yaml"))


def release_base_draft(options: argparse.Namespace) -> None:
    """Train a draft on the base model's stored answers, and release it by hand."""
    from hs_assets.defs.local.run import run
    from hs_assets.release.gate import set_release

    pipeline = open_arm(options, "adapted", is_fine_tuned=False)
    run(pipeline, "draft", Progress())
    show(options, base_draft=set_release(pipeline, "v1").released)


def run_arm(options: argparse.Namespace, arm: str) -> dict[str, Any]:
    """Run a recipe for the adapter stage by stage, and return its draft's folder and its time on the GPU."""
    from hs_assets.defs.local.run import run

    pipeline = open_arm(options, arm, is_fine_tuned=True)
    total = {"seconds": 0.0, "working_seconds": 0.0}
    for stage in ARM_STAGES:
        stopwatch = Stopwatch()
        began = time.monotonic()
        run(pipeline, stage, stopwatch)
        spent = {"seconds": time.monotonic() - began, "working_seconds": stopwatch.seconds}
        show(options, arm=arm, stage=stage, **{key: round(value, 1) for key, value in spent.items()})
        if stage in GPU_STAGES:
            total = {key: total[key] + spent[key] for key in total}
    version = pipeline.versions()[-1]
    draft = version.inputs.draft(pipeline.store)
    facts = {key: draft.manifest().facts[key] for key in ("samples", "tokens", "steps")}
    show(options, arm=arm, version=version.name, parent=version.parent, **facts)
    return total | {"folder": pipeline.store.url(draft.folder())}


def compare_drafts(options: argparse.Namespace, scratch_folder: str) -> None:
    """Print the acceptance of the adapted draft and of the base model's draft, against that trained from scratch."""
    from hs_assets.tools.compare import compare

    recipe = open_arm(options, "adapted", is_fine_tuned=True).recipe.file
    result = compare([scratch_folder, "v2", "v1"], recipe, timed=False, progress=Progress())
    for name, row in zip(("scratch", "adapted", "not adapted"), result["drafts"], strict=True):
        figures = {key: row[key] for key in ("acceptance_length", "change", "interval")}
        show(options, draft=name, prompts=result["prompts"], **figures)


def serve_beside_adapter(options: argparse.Namespace, folder: str) -> None:
    """Start the product's serving line, send the prompts to the adapter, and print the acceptance that vLLM counts."""
    from hs_assets.registry.serving_lines import serving_lines
    from hs_assets.release.scrape import scrape

    pipeline = open_arm(options, "adapted", is_fine_tuned=True)
    line = serving_lines(pipeline.recipe, pipeline.target, "eagle3", folder, 3, None)["command"]
    show(options, serving_line=line)
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    limits = ["--max-model-len=1024", "--max-num-seqs=64", f"--kv-cache-memory-bytes={2**30}"]
    sharing = ["--gpu-memory-utilization=0.05", "--distributed-executor-backend=uni"]
    rows = (options.data / PROMPTS).read_text().splitlines()[: options.samples]

    def ask(row: str) -> None:
        messages = [{"role": "user", "content": json.loads(row)["turns"][0]}]
        body = {
            "model": pipeline.target.model,
            "messages": messages,
            "temperature": 0,
            "max_tokens": options.max_tokens,
        }
        requests.post(f"{address}/v1/chat/completions", json=body, timeout=120).raise_for_status()

    with vllm_server(line, port, options.folder / "serve.log", *limits, *sharing), ThreadPoolExecutor(64) as pool:
        list(pool.map(ask, rows))
        [engine], _ = scrape([f"{address}/metrics"])
    show(options, served_acceptance_length=engine.counts.length, steps=engine.counts.steps)


def in_process(function: Any, *arguments: Any) -> Any:
    """Return the function's result from a new process, which gives its memory on the GPU back when it ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--folder", type=lambda text: Path(text).resolve(), help="a new one. Default: a temporary one")
    parser.add_argument("--rows", type=int, default=8192, help="conversations that the drafts are made from")
    parser.add_argument("--steps", type=int, default=80, help="of the fine-tune, with 16 conversations each")
    parser.add_argument("--samples", type=int, default=80, help="prompts to compare on")
    parser.add_argument("--max-tokens", type=int, default=256, help="of each answer")
    options = parser.parse_args()
    options.started = time.time()
    options.model = os.path.abspath(options.model) if os.path.isdir(options.model) else options.model
    options.folder = options.folder or Path(tempfile.mkdtemp(prefix="fine-tune-"))
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in TORCH_VARIABLES:  # so that neither arm compiles what the other need not
        os.environ.setdefault(name, str(options.folder / "compiled"))
    write_rows(options)

    with ThreadPoolExecutor(4) as pool:
        base = pool.submit(in_process, release_base_draft, options)
        in_process(fine_tune, options)
        running = pool.submit(in_process, run_arm, options, "scratch")
        base.result()
        adapted = in_process(run_arm, options, "adapted")
        served = pool.submit(in_process, serve_beside_adapter, options, adapted["folder"])
        scratch = running.result()
        shares = {key: round(adapted[key] / scratch[key], 3) for key in ("seconds", "working_seconds")}
        show(options, adapted_share_of_gpu_time=shares)
        in_process(compare_drafts, options, scratch["folder"])
        served.result()


if __name__ == "__main__":
    main()
