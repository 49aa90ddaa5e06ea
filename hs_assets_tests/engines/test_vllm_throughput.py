"""When regeneration takes replicas or float8, on a machine that is only described."""

from types import SimpleNamespace

import pytest
import torch

from hs_assets.engines.base import EngineSetup
from hs_assets.engines.generation import GenerationOptions
from hs_assets.engines.vllm import throughput
from hs_assets.engines.vllm.memory import GIB, Footprint, memory_arguments

SMALL, LARGE = GIB // 4, 16 * GIB
MACHINE = {"weights": SMALL, "is_plain": True, "is_hopper": True, "cores": 16, "free_share": 0.99, "engine_args": {}}
SMOLLM2 = Footprint(SMALL, 29_184, 4096, plain=True)
H100 = int(79.2 * GIB)


def gpu_defaults(target, dtype, max_length, engine_args, key, workload):
    return memory_arguments(SMOLLM2, workload, H100, engine_args)


def choose(monkeypatch, differences, options):
    machine = SimpleNamespace(**MACHINE | differences)
    platforms = SimpleNamespace(current_platform=SimpleNamespace(is_cuda=lambda: True))
    monkeypatch.setattr(throughput, "import_vllm", lambda: SimpleNamespace(platforms=platforms))
    monkeypatch.setattr(throughput, "is_plain_and_fits", lambda setup: machine.is_plain and not setup.engine_args)
    monkeypatch.setattr(throughput, "stored_bytes", lambda target: machine.weights)
    monkeypatch.setattr(throughput, "gpu_defaults", gpu_defaults)
    monkeypatch.setattr(throughput, "_is_hopper", lambda: machine.is_hopper)
    monkeypatch.setattr(throughput.os, "sched_getaffinity", lambda _: range(machine.cores), raising=False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (machine.free_share * H100, H100))
    setup = EngineSetup(None, "auto", 4096, machine.engine_args)
    return throughput.choose_throughput(setup, GenerationOptions(**{"rows": 20_000} | options))


@pytest.mark.parametrize(
    ("differences", "options", "replicas"),
    [
        ({}, {}, 4),
        ({}, {"rows": 4095}, 1),
        ({"cores": 5}, {}, 2),
        ({}, {"processes": 4}, 2),
        ({"free_share": 0.75}, {}, 3),
        ({"free_share": 0.1}, {}, 1),
        ({"is_plain": False}, {}, 1),
        ({"engine_args": {"gpu_memory_utilization": 0.3}}, {}, 1),
        ({}, {"replicas": 1}, 1),
        ({}, {"float8": True}, 1),
        ({"weights": LARGE}, {}, 1),
    ],
)
def test_a_small_target_gets_the_replicas_that_pay(monkeypatch, differences, options, replicas):
    chosen = choose(monkeypatch, differences, options)
    assert chosen.replicas == replicas
    assert max(chosen.arguments["compilation_config"]["cudagraph_capture_sizes"]) == chosen.concurrency


@pytest.mark.parametrize(
    ("differences", "options", "float8"),
    [
        ({}, {}, True),
        ({"engine_args": {"gpu_memory_utilization": 0.3}}, {}, True),
        ({}, {"float8": False}, False),
        ({}, {"rows": 511}, False),
        ({}, {"replicas": 2}, False),
        ({"weights": SMALL}, {"rows": 1000}, False),
        ({"is_plain": False}, {}, False),
        ({"is_hopper": False}, {}, False),
        ({"engine_args": {"quantization": "awq"}}, {}, False),
        ({"is_plain": False, "is_hopper": False}, {"float8": True, "rows": 1}, True),
    ],
)
def test_a_large_dense_target_answers_in_float8_where_that_pays(monkeypatch, differences, options, float8):
    assert choose(monkeypatch, {"weights": LARGE} | differences, options).float8 is float8
