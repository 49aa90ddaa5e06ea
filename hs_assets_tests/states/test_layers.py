from fractions import Fraction

import pytest

from hs_assets.states.layers import layer_ids
from hs_assets.utils.errors import UserError

MODELOPT = {
    12: ([1, 5, 8], [1, 3, 5, 7, 9]),
    28: ([1, 13, 24], [1, 7, 13, 19, 25]),
    30: ([1, 14, 26], [1, 8, 14, 20, 27]),
    32: ([1, 15, 28], [1, 8, 15, 22, 29]),
    36: ([1, 17, 32], [1, 9, 17, 25, 33]),
    61: ([1, 29, 57], [1, 15, 30, 44, 58]),
    80: ([1, 39, 76], [1, 20, 39, 58, 77]),
}


@pytest.mark.parametrize("depth", MODELOPT)
def test_presets_have_modelopts_values(depth):
    assert (layer_ids("eagle", depth), layer_ids("dflash", depth)) == MODELOPT[depth]


def test_eagle_from_4_to_80_layers():
    assert [layer_ids("eagle", depth) for depth in (4, 5, 6)] == [[0, 1], [1], [1, 2]]
    for depth in range(7, 81):
        vllm_default = [2, depth // 2, depth - 3]  # it counts the embedding
        assert [layer + 1 for layer in layer_ids("eagle", depth)] == vllm_default


def test_dflash_from_5_to_80_layers():
    assert [layer_ids("dflash", depth) for depth in (5, 6, 7)] == [[1, 2], [1, 2, 3], [1, 2, 3, 4]]
    for depth in range(8, 81):
        assert layer_ids("dflash", depth) == [round(1 + Fraction(depth - 4, 4) * pick) for pick in range(5)]


def test_a_list_is_sorted():
    assert layer_ids([11, 0, 5], 12) == [0, 5, 11]


@pytest.mark.parametrize(
    ("choice", "depth", "message"),
    [
        ("dflash", 4, "at least 5 layers, and this one has 4"),
        ("eagle", 1, "at least 2 layers"),
        ([2, 5, 2], 12, "repeats layer 2"),
        ([1, 12], 12, "layer 12 is out of range.* 0 to 11"),
        ([-1], 12, "layer -1 is out of range"),
    ],
)
def test_mistakes(choice, depth, message):
    with pytest.raises(UserError, match=message):
        layer_ids(choice, depth)
