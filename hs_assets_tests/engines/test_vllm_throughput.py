"""When regeneration takes replicas, on a machine that is only described."""

from types import SimpleNamespace

import pytest
import torch

from hs_assets.engines.base import EngineSetup
from hs_assets.engines.generation import GenerationOptions
from hs_assets.engines.vllm import throughput
from hs_assets.engines.vllm.memory import GIB

SMALL, LARGE = GIB // 4, 16 * GIB
MACHINE = {"weights": SMALL, "is_plain": True, "cores": 16, "free_share": 1.0, "engine_args": {}}


@pytest.mark.parametrize(
    ("differences", "options", "replicas"),
    [
        ({}, {}, 4),
        ({}, {"rows": 4095}, 1),
        ({"cores": 5}, {}, 2),
        ({}, {"processes": 4}, 2),
        ({"free_share": 0.7}, {}, 3),
        ({"free_share": 0.1}, {}, 1),
        ({"is_plain": False}, {}, 1),
        ({"engine_args": {"gpu_memory_utilization": 0.3}}, {}, 1),
        ({}, {"replicas": 1}, 1),
        ({}, {"float8": True}, 1),
        ({"weights": LARGE}, {}, 1),
    ],
)
def test_a_small_target_gets_the_replicas_that_pay(monkeypatch, differences, options, replicas):
    machine = SimpleNamespace(**MACHINE | differences)
    platforms = SimpleNamespace(current_platform=SimpleNamespace(is_cuda=lambda: True))
    memory = {"kv_cache_memory_bytes": 10 * GIB, "gpu_memory_utilization": 0.2}
    monkeypatch.setattr(throughput, "import_vllm", lambda: SimpleNamespace(platforms=platforms))
    monkeypatch.setattr(throughput, "is_plain_and_fits", lambda setup: machine.is_plain and not setup.engine_args)
    monkeypatch.setattr(throughput, "stored_bytes", lambda target: machine.weights)
    monkeypatch.setattr(throughput, "gpu_defaults", lambda *_: memory)
    monkeypatch.setattr(throughput, "_is_hopper", lambda: True)
    monkeypatch.setattr(throughput.os, "sched_getaffinity", lambda _: range(machine.cores), raising=False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (machine.free_share * 80 * GIB, 80 * GIB))
    setup = EngineSetup(None, "auto", 4096, machine.engine_args)
    chosen = throughput.choose_throughput(setup, GenerationOptions(**{"rows": 20_000} | options))
    assert chosen.replicas == replicas
    assert max(chosen.arguments["compilation_config"]["cudagraph_capture_sizes"]) == chosen.concurrency
