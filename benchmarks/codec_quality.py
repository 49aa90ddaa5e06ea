"""What does a codec cost in acceptance? Train on its states with several seeds, and score on bfloat16 ones.

    python -m benchmarks.codec_quality --data gsm8k_train.jsonl --rows 400 --model HuggingFaceTB/SmolLM2-135M-Instruct
    python -m benchmarks.codec_quality --data FILE... --seeds 8 --workers 8 --float8

Without --model, a small target is first trained on the data, which needs a GPU. Runs
with one seed see the same batches from the same initial weights, so differences are taken seed by seed,
with a 95% interval.
"""

import argparse
import multiprocessing
import os
import tempfile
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

from hs_assets.conversations.conversation import Account
from hs_assets.conversations.ingest import ingest
from hs_assets.drafts.methods import load_draft
from hs_assets.evaluation.acceptance import predict
from hs_assets.hardware import default_device, fast_dtype
from hs_assets.pipeline import Pipeline
from hs_assets.progress import Progress
from hs_assets.recipe import Recipe
from hs_assets.stages import Worker
from hs_assets.store.store import Store
from hs_assets.target.weights import read_parts
from hs_assets.training.corpus import Corpus, pack

CODECS = ("bf16", "int8", "int4")
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)


def pipeline(options: Any, codec: str, seed: int = 0, float8: bool = False) -> Pipeline:
    recipe = Recipe(
        file=options.scratch / "quality.yaml",
        target={"model": options.model or "./target"},
        datasets={file.name: {"path": str(file.absolute()), "limit": options.rows} for file in options.data},
        tokens={"max_length": 1024},
        states={"codec": codec, "engine": "torch"},
        draft={"epochs": options.epochs, "seed": seed, "float8": float8, "checkpoint_seconds": 3600},
        evaluation={"validation_share": options.validation_share},
    )
    return Pipeline(recipe, Store(options.scratch / "store"))


def train_target(options: Any, steps: int = 500) -> None:
    """An 8-layer Llama of 29M parameters."""
    rows = [row.messages for source in pipeline(options, "bf16").sources for row in source.conversations(Account())]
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


def tokenize(options: Any, number: int) -> None:
    own = pipeline(options, "bf16")
    list(Worker().tokens(own, [chunk.digest for chunk in ingest(own.sources[number], own.store, Progress()).chunks]))


def store_states(options: Any, codec: str) -> None:
    own = pipeline(options, codec)
    facts = [manifest.facts for manifest in Worker().states(own, [chunk.digest for chunk in own.inputs().chunks])]
    errors = np.mean([fact["codec_error"] for fact in facts], 0).round(4)
    print(f"{codec}: {sum(fact['tokens'] for fact in facts):,} tokens, error by layer {errors}", flush=True)


def length(options: Any, variant: str, seed: int) -> float:
    own, exact = (
        pipeline(options, variant.replace("float8", "int8"), seed, variant == "float8"),
        pipeline(options, "bf16"),
    )
    Worker().draft(own, own.inputs())
    parts, corpus, device = read_parts(own.target), Corpus(exact.store, exact.inputs()), default_device()
    draft = load_draft(own.store.url(own.inputs().draft(own.store).folder()), parts).to(device, fast_dtype(device))
    batches = corpus.read(
        pack(corpus.validation, corpus.lengths, 8192 if device.type == "cuda" else 1024), device, fast_dtype(device)
    )
    with torch.compiler.set_stance("force_eager"):  # one pass is not worth compiling for
        found = predict(draft, parts.head.select(slice(None), device, fast_dtype(device)), batches, Progress())[
            "length"
        ]
    print(f"{variant}, seed {seed}: {found:.4f}", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, nargs="+", required=True)
    parser.add_argument("--model")
    parser.add_argument("--rows", type=int, help="of each file")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--validation-share", type=float, default=0.1)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--float8", action="store_true", help="also train on int8 states with float8 products")
    options = parser.parse_args()

    def pool(workers: int = 1) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))

    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        if not options.model:
            with pool() as one:
                one.submit(train_target, options).result()
        with pool(min(options.workers, 4)) as few:
            list(few.map(tokenize, repeat(options), range(len(options.data))))
            list(few.map(store_states, repeat(options), CODECS))
        with pool(options.workers) as many:
            futures: dict[str, list[Any]] = {variant: [] for variant in CODECS + ("float8",) * options.float8}
            for seed in range(options.seeds):
                for variant, own in futures.items():
                    own.append(many.submit(length, options, variant, seed))
            lengths = {}
            for variant, own in futures.items():
                lengths[variant] = np.array([future.result() for future in own])
                base = "int8" if variant == "float8" else "bf16"
                change = lengths[variant] / lengths[base] - 1
                margin = stats.t.ppf(0.975, options.seeds - 1) * stats.sem(change)
                print(
                    f"== {variant}: {lengths[variant].mean():.4f}, {change.mean():+.2%} ± {margin:.2%} against {base}"
                )


if __name__ == "__main__":
    main()
