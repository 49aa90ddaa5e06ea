import numpy as np
import pytest

from benchmarks.agreement import predict
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.drafts import make_batch, make_draft, served_steps


def test_prediction_counts_unbroken_agreement_with_the_targets_whole_vocabulary():
    (draft, target), batch = make_draft(), make_batch(["0" + "1" * 12, "0011100111"])
    served = list(served_steps(draft, target, batch))
    for row, step, logits in served:  # make the target agree with a few chains, for a while
        if (row, step) in {(0, 0), (0, 1), (0, 2), (5, 0), (8, 1)}:
            batch.states[row + 1 + step, -1] = target.head.weight[draft.vocabulary[logits.argmax()]]
    right = {
        (row, step): draft.vocabulary[logits.argmax()] == target.head(batch.states[row + 1 + step, -1]).argmax()
        for row, step, logits in served
    }
    expected = [
        np.mean([all(right[row, k] for k in range(step + 1)) for row, position in right if position == step])
        for step in range(3)
    ]
    predicted = predict(draft, target.head, [batch], Progress())
    assert min(expected) > 0
    assert predicted["per_position"] == pytest.approx(expected)
    assert predicted["length"] == pytest.approx(1 + sum(expected))
