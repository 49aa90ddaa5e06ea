import pytest
import torch

from hs_assets.store.filesystem import StoreError
from hs_assets.training import checkpoints
from hs_assets.training.distributed import Ranks
from hs_assets.utils.progress import Progress


def test_a_save_holds_a_bounded_number_of_bytes_and_restores_every_tensor(store, monkeypatch):
    tensors = {str(number): torch.full([10], float(number)) for number in range(20)}
    monkeypatch.setattr(checkpoints, "STAGING_BYTES", 3 * tensors["0"].nbytes)

    def state():
        for taken, item in enumerate(tensors.items()):
            assert taken - len(store.files("checkpoints")) <= 3
            yield item

    saved = checkpoints.Checkpoints(store, "draft", None, Ranks(), "rows")
    saved.save(1, state())
    assert saved.find_latest(Progress()) == 1
    assert all(torch.equal(saved.load(key, torch.empty(10)), tensor) for key, tensor in tensors.items())


def test_a_tensor_that_cannot_be_written_leaves_no_checkpoint(store):
    saved = checkpoints.Checkpoints(store, "draft", None, Ranks(), "rows")
    with pytest.raises(StoreError, match="Cannot write"):
        saved.save(1, [("sound", torch.ones(1)), ("too long a name" * 50, torch.ones(1))])
    assert store.files("checkpoints") == {}
