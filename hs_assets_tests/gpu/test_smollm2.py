"""The main job with a real model and default settings, and then the server that the printed line starts."""

import gzip
import json
import os
import shlex
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import requests
import yaml

from hs_assets.evaluation.held_out import held_out_prompts
from hs_assets.registry.speeds import fastest
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets_tests.support.default_runs import released_draft

MODEL = os.environ.get("HS_ASSETS_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")  # or a folder that holds it
START_SECONDS = 600


@contextmanager
def serving(line, log):
    """Yield the address of the server that the line starts, on a free port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
    variables = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    with open(log, "w") as output:
        command = [*shlex.split(line), "--port", str(port)]
        server = subprocess.Popen(command, env=variables, stdout=output, stderr=output, start_new_session=True)
    try:
        while not is_up(address):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.5)
        yield address
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def is_up(address):
    try:
        return requests.get(f"{address}/health", timeout=5).ok
    except requests.RequestException:
        return False


def ask(address, route, **body):
    response = requests.post(f"{address}/v1/{route}", json=body | {"temperature": 0, "max_tokens": 512}, timeout=300)
    assert response.ok, response.text
    return response.json()["choices"][0]


def acceptance_length(address):
    from prometheus_client.parser import text_string_to_metric_families  # vLLM brings it

    families = text_string_to_metric_families(requests.get(f"{address}/metrics", timeout=30).text)
    counts = {sample.name: sample.value for family in families for sample in family.samples}
    return 1 + counts["vllm:spec_decode_num_accepted_tokens_total"] / counts["vllm:spec_decode_num_drafts_total"]


@pytest.mark.usefixtures("gpu")
def test_prompts_alone_lead_to_a_draft_that_a_server_accepts_as_reported(project, shared, wait_for_whole_gpu):
    with gzip.open(shared / "data/generated/smollm2_135m_answers.jsonl.gz", "rt") as lines:
        project.data({"messages": json.loads(line)["messages"][:1]} for line in list(lines)[::4])
    recipe = {"target": {"model": MODEL}, "datasets": {"chat": {"path": "data.jsonl"}}, "answers": {"regenerate": True}}
    (project.folder / "demo.yaml").write_text(yaml.safe_dump(recipe))
    draft = released_draft(project)
    print(json.dumps({key: draft[key] for key in ("served", "speeds", "same_text", "command")}))

    pipeline = project.pipeline()
    tokenizer = ChatTokenizer.load(pipeline.target, pipeline.tokens)
    [prompts] = held_out_prompts(pipeline.store, pipeline.inputs(), tokenizer, 4000, 256).values()
    wait_for_whole_gpu()  # a server takes all of it
    with serving(draft["command"], project.folder / "server.log") as address, ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda prompt: ask(address, "completions", prompt=prompt.ids), prompts))
        counted = acceptance_length(address)
        reply = ask(address, "chat/completions", messages=[{"role": "user", "content": "What is France's capital?"}])
    assert "Paris" in reply["message"]["content"]

    # The line drafts as many tokens as was fastest. Its timing at the highest concurrency used all these prompts.
    length = fastest(draft["speeds"])["draft_length"]
    reported = [speed["acceptance_length"] for speed in draft["speeds"] if speed["draft_length"] == length][-1]
    print(f"With {length} drafted, /metrics give {counted:.3f} and the evaluation {reported:.3f}.")
    low, high = draft["served"]["interval"]
    assert counted == pytest.approx(reported, abs=(high - low) / 2)  # rounding changes many of the answers
    assert draft["foreign_lines"] == []
