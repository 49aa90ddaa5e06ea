from dataclasses import replace

import pytest
import torch

from hs_assets.drafts.checkpoint_io import from_export, with_window
from hs_assets_tests.support.drafts import block_logits_of, logits_of, make_batch, make_draft

WINDOW = 32
KINDS = [
    {},
    {"norms": ["qk_norm"]},
    *({"type": kind, "depth": 2} for kind in ("dflash", "dspark", "dflash2", "dspine")),
]


def last_logits(draft, batch):
    """Return the logits of the rollout or block that starts ten tokens before the end."""
    return (logits_of if draft.method == "eagle3" else block_logits_of)(draft, batch)[1][-10]


def with_another_beginning(batch):
    states = batch.states.clone()
    states[:8] = 3 * torch.randn_like(states[:8])
    return replace(batch, states=states)


@pytest.mark.parametrize("keys", KINDS, ids=str)
def test_a_saved_draft_ignores_only_what_is_beyond_its_window(keys):
    draft, target = make_draft(sliding_window=WINDOW, **keys)
    draft = from_export(draft.config, draft.export(), target, "saved", draft.settings)
    short, long = (make_batch(["0" * 10 + "1" * length]) for length in (20, 60))
    assert torch.equal(last_logits(draft, long), last_logits(draft, with_another_beginning(long)))
    assert not torch.equal(last_logits(draft, short), last_logits(draft, with_another_beginning(short)))


@pytest.mark.parametrize("keys", KINDS, ids=str)
def test_a_window_changes_nothing_in_a_context_that_fits_it(keys):
    draft, target = make_draft(**keys)
    windowed = with_window(draft, target, WINDOW)
    short, long = (make_batch(["0" * 10 + "1" * length]) for length in (15, 60))
    torch.testing.assert_close(last_logits(windowed, short), last_logits(draft, short), rtol=1e-3, atol=1e-3)
    assert not torch.allclose(last_logits(windowed, long), last_logits(draft, long), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("keys", KINDS, ids=str)
def test_a_window_can_be_taken_away_again(keys):
    draft, target = make_draft(**keys)
    restored = with_window(with_window(draft, target, WINDOW), target, 0)
    long = make_batch(["0" * 10 + "1" * 60])
    torch.testing.assert_close(last_logits(restored, long), last_logits(draft, long), rtol=1e-3, atol=1e-3)
