"""What the quality benchmarks share: a target, stored states, and one way to score a draft."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # the first allows forks

import numpy as np
import torch
from scipy import stats
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from benchmarks.agreement import predict
from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.ingest import ingest
from hs_assets.drafts.base import Draft
from hs_assets.drafts.checkpoint_io import load_draft
from hs_assets.evaluation.held_out import given_prompts
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.stages.worker import Worker
from hs_assets.store.store import Store
from hs_assets.target.weights import read_parts
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.training import trainer
from hs_assets.training.dataset import DraftDataset, pack
from hs_assets.utils.device import default_device, fast_dtype
from hs_assets.utils.progress import Progress

LONGEST_PROMPT = 384
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, nargs="+", required=True)
    parser.add_argument("--scratch", type=Path, required=True, help="keeps the target and the states between runs")
    parser.add_argument("--model", help="without it, a small target is trained on the data, which needs a GPU")
    parser.add_argument("--rows", type=int, help="of each file")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--validation-share", type=float, default=0.1)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1)
    return parser


def pool(workers: int = 1) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))


def pipeline(options: Any, codec: str = "int8", prompts: Path | None = None, **draft: Any) -> Pipeline:
    recipe = Recipe(
        file=options.scratch / "quality.yaml",
        target={"model": options.model or "./target"},
        datasets={file.name: {"path": str(file.absolute()), "limit": options.rows} for file in options.data},
        tokens={"max_length": 1024},
        states={"codec": codec, "engine": "torch"},
        draft={"epochs": options.epochs, "checkpoint_seconds": 3600, **draft},
        evaluation={"validation_share": options.validation_share, "prompts": prompts and str(prompts.absolute())},
    )
    return Pipeline(recipe, Store(options.scratch / "store"))


def prompts_in(options: Any, file: Path) -> list[list[int]]:
    """Return the token ids of a file's prompts, as many as `options.prompts` says."""
    lab = pipeline(options, prompts=file)
    lab.read_prompts()
    assert lab.prompts
    tokenizer = ChatTokenizer.load(lab.target, lab.tokens)
    return [prompt.ids for prompt in given_prompts(lab.prompts.rows, tokenizer, LONGEST_PROMPT, options.prompts)]


def prepare(options: Any, variants: list[dict[str, Any]]) -> None:
    """The target, and the states that each variant of `pipeline` needs."""
    if not options.model and not (options.scratch / "target").exists():
        with pool() as one:
            one.submit(_train_target, options).result()
    with pool(min(options.workers, 4)) as few:
        list(few.map(_tokenize, repeat(options), range(len(options.data))))
        list(few.map(_store_states, repeat(options), variants))


def train(lab: Pipeline, progress: Progress | None = None) -> Draft:
    inputs, target = lab.inputs(), read_parts(lab.target)
    if not inputs.draft(lab.store).committed():
        trainer.train(lab.store, inputs, target, progress or Progress())
    return load_draft(lab.store.url(inputs.draft(lab.store).folder()), target, inputs.settings)


def score(draft: Draft, lab: Pipeline, half: int | None = None) -> dict[str, Any]:
    """On the validation split of `lab`, or on one half of its conversations."""
    corpus, device = DraftDataset(lab.store, lab.inputs()), default_device()
    dtype, samples = fast_dtype(device), corpus.validation
    if half is not None:
        lower = lab.inputs().model_copy(update={"validation_share": lab.inputs().validation_share / 2})
        samples = samples[np.isin(samples, DraftDataset(lab.store, lower).validation, invert=bool(half))]
    batches = corpus.read(pack(samples, corpus.lengths, 8192 if device.type == "cuda" else 1024), device, dtype)
    head = read_parts(lab.target).head.select(slice(None), device, dtype)
    with torch.compiler.set_stance("force_eager" if draft.max_steps is None else "default"):  # flex attention needs it
        return predict(draft.to(device, dtype), head, batches, Progress())


def change(lengths: Any, base: Any) -> str:
    """Seed by seed, with a 95% interval."""
    changes = np.array(lengths) / np.array(base) - 1
    return f"{changes.mean():+.2%} ± {stats.t.ppf(0.975, len(changes) - 1) * stats.sem(changes):.2%}"


def _train_target(options: Any, steps: int = 500) -> None:
    """An 8-layer Llama of 29M parameters."""
    rows = [row.messages for source in pipeline(options).sources for row in source.conversations(DropStats())]
    model = ByteLevelBPETokenizer()
    model.train_from_iterator((m["content"] for row in rows for m in row), 8192, 2, False, ["<turn>", "<end>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=model._tokenizer, eos_token="<end>", chat_template=TEMPLATE)
    np.random.default_rng(0).shuffle(rows)
    text = torch.tensor(np.concatenate(tokenizer.apply_chat_template(rows)["input_ids"]), device="cuda")
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=8192, num_key_value_heads=4, tie_word_embeddings=True, eos_token_id=1, **sizes)
    target = AutoModelForCausalLM.from_config(config).cuda()
    optimizer = torch.optim.AdamW(target.parameters(), 2e-3, (0.9, 0.95), weight_decay=0.1, fused=True)
    rate = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 50, 1 - step / steps))
    for _ in range(steps):
        ids = text[torch.randint(len(text) - 512, (56, 1), device="cuda") + torch.arange(512, device="cuda")]
        with torch.autocast("cuda", torch.bfloat16):
            loss = target(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(target.parameters(), 1.0)
        optimizer.step()
        rate.step()
        optimizer.zero_grad()
    print(f"target: {len(text):,} tokens, last loss {loss.item():.2f}", flush=True)
    target.bfloat16().save_pretrained(options.scratch / "target")
    tokenizer.save_pretrained(options.scratch / "target")


def _tokenize(options: Any, number: int) -> None:
    lab = pipeline(options)
    list(Worker().tokens(lab, [chunk.digest for chunk in ingest(lab.sources[number], lab.store, Progress()).chunks]))


def _store_states(options: Any, variant: dict[str, Any]) -> None:
    lab = pipeline(options, **variant)
    facts = [manifest.facts for manifest in Worker().states(lab, [chunk.digest for chunk in lab.inputs().chunks])]
    errors = np.mean([fact["codec_error"] for fact in facts], 0).round(4)
    print(f"{variant}: {sum(fact['tokens'] for fact in facts):,} tokens, error by layer {errors}", flush=True)
