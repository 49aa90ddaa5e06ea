"""A real `vllm serve` that follows a delivered folder, and a target whose traffic is of two kinds."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain

import requests
import torch

from benchmarks.servers.processes import free_port, wait_for
from benchmarks.servers.vllm_server import vllm_server
from hs_assets.release.scrape import scrape
from hs_assets_tests.support.nights import fitted_target
from hs_assets_tests.support.tiny import sums

LIVE_SWAP = [
    "--middleware=hs_assets.engines.vllm.live_swap.FollowReleases",
    "--worker-extension-cls=hs_assets.engines.vllm.live_swap.DraftLoader",
]
ON_A_CPU = ["--enforce-eager", f"--kv-cache-memory-bytes={64 << 20}"]
ON_A_GPU = ["--gpu-memory-utilization=0.05", f"--kv-cache-memory-bytes={64 << 20}", "--max-num-seqs=8"]


def flags(start, stop):
    """Rows that have nothing in common with `sums`."""
    answer = "Red, green, blue, yellow and black fly on my flag."
    return [{"id": f"flag-{n}", "question": f"Describe flag {n}.", "answer": answer} for n in range(start, stop)]


def target_of_two_kinds(folder, config=None):
    return fitted_target(folder, list(chain(*zip(sums(0, 40), flags(0, 40), strict=True))), config)


@contextmanager
def running(command, **environment):
    """Yield a process, and end it and its children afterwards."""
    process = subprocess.Popen(command, env=os.environ | environment, start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


class Server:
    def __init__(self):
        self.port = free_port()
        self.metrics_url = f"http://127.0.0.1:{self.port}/metrics"

    @contextmanager
    def serving(self, draft, folder):
        """Run the serving line of a draft in `status`, with the delivered folder in place of the store's."""
        line = draft["command"].replace(draft["path"], str(folder))
        arguments = ["--max-model-len=128", *LIVE_SWAP, *(ON_A_GPU if torch.cuda.is_available() else ON_A_CPU)]
        with vllm_server(line, self.port, folder.parent / "server.log", *arguments) as self._process:
            self.wait_for_version(draft["version"])
            yield

    def serves(self, version):
        assert self._process.poll() is None, "vLLM has ended"
        with suppress(requests.RequestException):
            return requests.get(self.metrics_url, timeout=5).headers.get("x-draft-version") == version

    def wait_for_version(self, version):
        wait_for(version, lambda: self.serves(version), 60)

    def answers_until(self, version, rows):
        """Keep the server busy until it has swapped that version in, and return the distinct answers that it gave."""
        answers, deadline = set(), time.monotonic() + 120
        while not answers or not self.serves(version):
            assert time.monotonic() < deadline
            answers.add(tuple(self.measure(rows)[0]))
        return answers

    def chat(self, row):
        """Ask a row's question, and return the line that a gateway would log."""
        request = {"messages": [{"role": "user", "content": row["question"]}], "temperature": 0, "max_tokens": 32}
        reply = requests.post(f"http://127.0.0.1:{self.port}/v1/chat/completions", json=request, timeout=200)
        reply.raise_for_status()
        return {"request": request, "response": reply.json()}

    def traffic(self, rows, concurrency=8):
        with ThreadPoolExecutor(concurrency) as pool:
            return list(pool.map(self.chat, rows))

    def measure(self, rows):
        """Return the answers to these rows, and the acceptance length that vLLM counts for them."""
        [before], _ = scrape([self.metrics_url])
        answers = [line["response"]["choices"][0]["message"]["content"] for line in self.traffic(rows, 1)]
        [after], _ = scrape([self.metrics_url])
        accepted = sum(after.counts.accepted) - sum(before.counts.accepted)
        return answers, 1 + accepted / (after.counts.steps - before.counts.steps)
