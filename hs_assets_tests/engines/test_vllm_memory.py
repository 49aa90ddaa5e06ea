import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_assets.engines.vllm.memory import GIB, LARGEST_SHARE, Footprint, Workload, memory_arguments
from hs_assets.utils.errors import UserError

H100, H200 = 79 * GIB, 140 * GIB
SMOLLM2 = Footprint(270 * 10**6, 29_184, 4096, plain=True)
QWEN3_8B = Footprint(16_400 * 10**6, 180_224, 4096, plain=True)
GPT_OSS_120B = Footprint(61 * GIB, 90_112, 4096, plain=False)
KIMI = Footprint(554 * GIB, 158_976, 4096, plain=True)


def capture(share, state_bytes):
    return Workload(2**16, state_bytes, share)


def test_a_small_target_leaves_most_of_the_card_free():
    arguments = memory_arguments(SMOLLM2, capture(0.85, 4608), H100, {})
    assert arguments["gpu_memory_utilization"] < 0.12
    assert arguments["kv_cache_memory_bytes"] == 2**16 * (29_184 + 4608)


def test_a_large_target_generates_with_the_whole_card():
    assert memory_arguments(QWEN3_8B, Workload(), H100, {}) == {}


def test_capture_has_room_beside_the_weights_of_the_largest_targets():
    kimi = memory_arguments(KIMI, capture(0.5, 57_344), H200, {"tensor_parallel_size": 8})
    assert 15 * GIB < kimi["gpu_memory_utilization"] * H200 - 554 * GIB / 8 < 25 * GIB
    gpt_oss = memory_arguments(GPT_OSS_120B, capture(0.85, 23_040), H100, {})
    assert gpt_oss["gpu_memory_utilization"] * H100 - 61 * GIB > 12 * GIB


def test_the_recipes_own_sizing_stands():
    assert memory_arguments(SMOLLM2, Workload(), H100, {"gpu_memory_utilization": 0.3}) == {}


@given(st.integers(1, 200 * GIB), st.integers(1, 10**6), st.integers(1, 2**18), st.booleans())
def test_a_fixed_cache_holds_the_longest_sequence_and_fits_its_share(weights, token_bytes, longest, plain):
    arguments = memory_arguments(Footprint(weights, token_bytes, longest, plain), capture(0.5, 0), H200, {})
    assert 0 < arguments["gpu_memory_utilization"] <= LARGEST_SHARE
    if cache := arguments.get("kv_cache_memory_bytes"):
        assert plain and longest * token_bytes < cache < arguments["gpu_memory_utilization"] * H200 - weights


@pytest.mark.parametrize(("footprint", "replicas"), [(SMOLLM2, 4), (SMOLLM2, 10), (QWEN3_8B, 2), (QWEN3_8B, 3)])
def test_replicas_fit_the_card_together(footprint, replicas):
    arguments = memory_arguments(footprint, Workload(replicas=replicas), H100, {})
    share = arguments["gpu_memory_utilization"]
    assert replicas * share < LARGEST_SHARE
    assert 4096 * footprint.token_bytes < arguments["kv_cache_memory_bytes"] < share * H100 - footprint.weight_bytes


def test_more_replicas_than_fit_are_refused():
    with pytest.raises(UserError, match=r"answers\.replicas is 4, but each needs 23 GiB, and the GPU has 79"):
        memory_arguments(QWEN3_8B, Workload(replicas=4), H100, {})
