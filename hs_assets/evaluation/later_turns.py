"""The later turns of `evaluation.prompts`, which follow the target's own answer where a row records none."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from hs_assets.conversations.conversation import Conversation
from hs_assets.evaluation.answering import Answerer
from hs_assets.evaluation.held_out import Prompt, encoded_prompts
from hs_assets.registry.eval_prompts import first_prompt, interleave_categories

Answers = Mapping[tuple[int, ...], list[int]]  # the target's answer to each first turn, as token ids


def later_prompts(answerer: Answerer, rows: Iterable[Conversation], answers: Answers) -> list[Prompt]:
    """Return a prompt for each of up to `evaluation.samples` rows that fit."""
    return answerer.prompts_that_fit(_prompts(answerer, rows, answers), "later turns")


def _prompts(answerer: Answerer, rows: Iterable[Conversation], answers: Answers) -> Iterator[Prompt]:
    def encode(row: Conversation) -> Iterator[Prompt]:
        return encoded_prompts([row], answerer.chat_tokenizer)

    for row in interleave_categories(rows):
        first = first_prompt(row)
        if len(row.messages) > len(first.messages) + 1:  # it has its own history
            yield from encode(row)
            continue
        for prompt in encode(first):
            if answer := answers.get(tuple(prompt.ids)):
                text = answerer.chat_tokenizer.tokenizer.decode(answer, skip_special_tokens=True)
                messages = [*first.messages, {"role": "assistant", "content": text}, row.messages[-1]]
                yield from encode(replace(row, messages=messages))
