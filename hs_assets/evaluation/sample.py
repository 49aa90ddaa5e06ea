"""The answer that a report shows, with the tokens that the draft supplied marked.

Its prompt is ours, so an evaluation and a report hold no text of the user's rows or prompts.
"""

from itertools import groupby
from typing import Any

import numpy as np

SAMPLE_PROMPT = "Write a Python function that adds up the numbers from 1 to n, and explain step by step how it works."
SAMPLE_TOKENS = 200


def marked_spans(answer: list[int], accepted: np.ndarray, tokenizer: Any) -> list[tuple[str, bool]]:
    """Return the answer's text in spans, each with whether it was drafted.

    `accepted[i]` is how many tokens are accepted of a draft made after token i.
    """
    drafted: list[bool] = []
    while len(drafted) < len(answer):  # a token of the target's, and then those accepted after it
        drafted += [False] + [True] * int(accepted[len(drafted)])
    spans = []
    end = 0
    written = 0
    for was_drafted, tokens in groupby(drafted[: len(answer)]):
        end += len(list(tokens))
        text = tokenizer.decode(answer[:end]).rstrip("\ufffd")  # a token may end inside a character
        spans.append((text[written:], was_drafted))
        written = len(text)
    return spans
