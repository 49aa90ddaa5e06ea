import pytest

from hs_assets.registry.speeds import Speed, speedups
from hs_assets.release.advice import RELEASED, advise, served_speeds

SCHEDULE = {"num_speculative_tokens": 3, "num_speculative_tokens_per_batch_size": [[1, 5, 3], [6, 32, 0]]}


def advice(rates, options=None, accelerator=True):
    """`rates` has, by concurrency, the tokens a second with three drafted. The target alone gives 100."""
    speeds = [
        Speed(concurrency=concurrency, draft_length=length, tokens_per_second=rate)
        for concurrency in rates
        for length, rate in ((0, 100), (1, 90), (3, rates[concurrency]))
    ]
    draft = {"problems": [], "gate": {"passed": True}, "accelerator": accelerator}
    return advise(draft, RELEASED, "v0001", served_speeds(speedups(speeds), options))


@pytest.mark.parametrize(
    ("given", "tone", "words"),
    [
        (advice({1: 186, 32: 120}), "good", "At its worst, with 32 requests at once, it is 1.20 times as fast"),
        (advice({1: 186, 32: 99}), "mixed", "At its worst, with 32 requests at once, it is 1.0% slower"),
        (advice({1: 186, 32: 99}, SCHEDULE), "mixed", "With 32 requests at once, drafting does not pay"),
        (advice({1: 95, 32: 92}), "bad", "At its best, with one request at a time, it is 5.0% slower"),
        (advice({1: 186}, accelerator=False), "mixed", "It was timed on a CPU."),
        (advice({}), "mixed", "has not been measured"),
    ],
)
def test_the_advice_names_the_worst_load_of_the_command_that_is_given(given, tone, words):
    assert given.tone == tone and words in given.reason
