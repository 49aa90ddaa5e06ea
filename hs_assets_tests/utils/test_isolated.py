import os

import pytest

from hs_assets.utils.isolated import Isolated, ProcessLost


def test_calls_reach_the_object_in_another_process():
    numbers = Isolated(list, [3, 1])
    numbers.call(list.append, 2)
    assert numbers.call(sorted) == [1, 2, 3]
    with pytest.raises(RuntimeError, match="not in list"):
        numbers.call(list.remove, 9)
    assert numbers.call(len) == 3


def test_a_killed_process_is_an_error_and_a_dropped_one_ends():
    killed = Isolated(os.getpid)
    with pytest.raises(ProcessLost, match="Run again"):
        killed.call(os.kill, 9)
    dropped = Isolated(os.getpid)
    pid = dropped.call(int)
    del dropped
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
