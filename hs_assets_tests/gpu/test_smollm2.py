"""The main job with a real model and default settings, and then the server that the printed line starts."""

import gzip
import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import yaml

from benchmarks.servers.processes import free_port
from benchmarks.servers.vllm_server import vllm_server
from hs_assets.evaluation.held_out import held_out_prompts
from hs_assets.release.scrape import scrape
from hs_assets.store.store import home
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets_tests.support.default_runs import released_draft

MODEL = os.environ.get("HS_ASSETS_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")  # or a folder that holds it
# Other tests share the GPU, and a server would take all of it. Fewer sequences need fewer CUDA graphs.
SHARED_GPU = ["--kv-cache-memory-bytes", "4000000000", "--gpu-memory-utilization", "0.1", "--max-num-seqs", "64"]


def ask(address, route, **body):
    response = requests.post(f"{address}/v1/{route}", json=body | {"temperature": 0, "max_tokens": 512}, timeout=300)
    assert response.ok, response.text
    return response.json()["choices"][0]


def acceptance_by_position(address):
    [engine], _ = scrape([f"{address}/metrics"])
    return engine.counts.per_position


def load_and_draft_lengths(draft):
    """Return the most requests at once at which the serving line drafts, and its draft lengths up to there."""
    options = json.loads(next(word for word in shlex.split(draft["command"]) if "num_speculative_tokens" in word))
    schedule = options.get("num_speculative_tokens_per_batch_size", [[1, 64, options["num_speculative_tokens"]]])
    drafting = [tier for tier in schedule if tier[2]]
    return drafting[-1][1], {length for _, _, length in drafting}


@pytest.mark.usefixtures("gpu")
def test_prompts_alone_lead_to_a_draft_that_a_server_accepts_as_reported(project, shared, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_COMPILE_THREADS", raising=False)  # which scripts/test-gpu sets
    with gzip.open(shared / "data/generated/smollm2_135m_answers.jsonl.gz", "rt") as lines:
        project.data({"messages": json.loads(line)["messages"][:1]} for line in list(lines)[::6])
    recipe = {"target": {"model": MODEL}, "datasets": {"chat": {"path": "data.jsonl"}}, "answers": {"regenerate": True}}
    (project.folder / "demo.yaml").write_text(yaml.safe_dump(recipe))
    draft = released_draft(project, may_be_slower=True)
    (project.folder / "draft.log").write_text(json.dumps(draft))
    print(f"The run started vLLM {draft['vllm_starts']} times.")

    pipeline = project.pipeline()
    tokenizer = ChatTokenizer.load(pipeline.target, pipeline.tokens)
    [prompts] = held_out_prompts(pipeline.store, pipeline.inputs(), tokenizer, 4000, 256).values()
    threads, lengths = load_and_draft_lengths(draft)
    if "TRITON_CACHE_DIR" not in os.environ:  # the run's kernels shorten the server's start
        monkeypatch.setenv("TRITON_CACHE_DIR", str(home() / "compiled"))
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    server = vllm_server(draft["command"], port, project.folder / "server.log", *SHARED_GPU)
    with server, ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda prompt: ask(address, "completions", prompt=prompt.ids), prompts))
        counted = acceptance_by_position(address)
        reply = ask(address, "chat/completions", messages=[{"role": "user", "content": "What is France's capital?"}])
    assert "Paris" in reply["message"]["content"]

    reported = draft["served"]["per_position"][: min(lengths)]  # the positions that every step of the server drafted
    print(f"With {threads} requests at once, /metrics give {counted} by position, and {reported} was reported.")
    low, high = draft["served"]["interval"]
    bound = (high - low) / 2  # rounding changes many of the answers
    if lengths != {len(draft["served"]["per_position"])}:
        bound += 0.05 * draft["served"]["length"]  # at another draft length, steps begin at other places in the text
    assert 1 + sum(counted[: len(reported)]) == pytest.approx(1 + sum(reported), abs=bound)
    assert draft["vllm_starts"] <= 2
    assert draft["foreign_lines"] == []
