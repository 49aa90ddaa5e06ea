"""Regeneration against a real `vllm serve`, behind a relay that records requests and adds faults."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
import requests

from hs_assets.answers.regenerate import read_answers
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.endpoint import answered, endpoint, questions

ANSWERS = {"regenerate": True, "max_tokens": 24}
TOKENS = {"max_length": 128}


class Serve:
    def __init__(self, target, log):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.target, self.log, self.url = target, log, f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [Path(sys.executable).with_name("vllm"), "serve", self.target, "--port", str(self.port)]
        command += ["--host", "127.0.0.1", "--dtype", "float32", "--max-model-len", "128", "--enforce-eager"]
        command += ["--kv-cache-memory-bytes", str(64 << 20), "--distributed-executor-backend", "uni"]
        environment = {name: value for name, value in os.environ.items() if name != "VLLM_ENABLE_V1_MULTIPROCESSING"}
        environment["GLOO_SOCKET_IFNAME"] = "lo"
        with open(self.log, "ab") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture
def serve(target, tmp_path):
    server = Serve(target, tmp_path / "serve.log")
    server.start()
    yield server
    server.kill()


def test_kills_and_faults_lose_nothing_and_no_committed_row_is_asked_for_again(project, serve):
    asked, lock = Counter(), threading.Lock()
    script = {"faults": [], "die_after": None}

    def relay(path, headers, body):
        if body:
            with lock:
                asked[tuple(body["prompt"])] += 1
                if script["faults"]:
                    return script["faults"].pop(), {}
                if script["die_after"] and len(asked) > script["die_after"]:
                    script["die_after"] = None
                    serve.kill()
        try:
            response = requests.request("POST" if body else "GET", serve.url + path, json=body, timeout=60)
        except requests.ConnectionError:
            return None
        return response.status_code, response.content

    def committed_prompts():
        pipeline = project.pipeline()
        tokenizer = ChatTokenizer.load(pipeline.target, pipeline.tokens)
        return {tuple(tokenizer.prompt_ids(messages[:1])) for messages in answered(project).values()}

    project.data(questions(0, 64))
    with endpoint(relay) as url:
        answers = ANSWERS | {"url": url, "concurrency": 4}
        project.recipe(answers=answers | {"wait_seconds": 200}, tokens=TOKENS)  # the server is still starting
        project.kill_when(lambda: project.count("answers") >= 3, "run", "demo.yaml", "--until", "answers")
        time.sleep(0.5)  # requests that were on their way
        kept = committed_prompts()
        assert 24 <= len(kept) < 48

        script |= {"faults": [429, 500] * 3, "die_after": 52}
        project.recipe(answers=answers | {"wait_seconds": 5}, tokens=TOKENS)
        with pytest.raises(UserError, match="Gave up"):
            project.run(until="answers")
        assert not script["faults"] and all(asked[prompt] == 1 for prompt in kept)
        before = {prompt: asked[prompt] for prompt in committed_prompts()}
        assert len(before) == 48

        serve.start()
        project.recipe(answers=answers | {"wait_seconds": 200}, tokens=TOKENS)
        project.run(until="tokens")
        assert {prompt: asked[prompt] for prompt in before} == before
    assert project.status()["rows"]["kept"] == 64

    # vLLM in this process, undisturbed and with the same seeds, draws the same answers. So does the chat API.
    through_faults = answered(project)
    for name, rows, settings in (("local", 64, {"engine": "vllm"}), ("chat", 8, {"url": serve.url, "api": "chat"})):
        project.data(questions(0, rows)[::-1], f"{name}.jsonl")
        project.recipe(name, dataset={"path": f"{name}.jsonl"}, answers=ANSWERS | settings, tokens=TOKENS)
        project.run(name, until="answers")
        found = {
            row: (messages[1]["token_ids"], messages[1].get("cut")) for row, messages in answered(project, name).items()
        }
        assert found == {row: (through_faults[row][1]["token_ids"], through_faults[row][1].get("cut")) for row in found}
        assert len(found) == rows


def test_the_server_writes_prompts_and_several_answers(project, serve):
    project.data(questions(0, 2))
    datasets = {"main": {"path": "data.jsonl"}, "written": {"synthesize": 8}}
    answers = ANSWERS | {"url": serve.url, "samples": 3, "wait_seconds": 200}
    project.recipe(datasets=datasets, answers=answers, tokens={"max_length": 120})
    pipeline = project.tokenize()
    sampled, written = (
        [row for row in read_answers(pipeline.artifact("answers", pipeline.chunks(source)[0].digest)) if row]
        for source in pipeline.sources
    )
    assert len({tuple(row.messages[1]["token_ids"]) for row in sampled}) == 6
    prompts = [row.messages[0]["content"] for row in written]
    assert prompts and len(set(prompts)) == len(prompts)
    assert all(
        row.messages[1]["token_ids"] and "The target writes" not in row.messages[0]["content"] for row in written
    )
