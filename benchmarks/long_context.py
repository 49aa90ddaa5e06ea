"""Predict a draft's acceptance length after a long history, with and without sliding windows.

    python -m benchmarks.long_context DRAFT --model MODEL --history answers.jsonl.gz --report mt_bench_questions.jsonl

Each prompt becomes the last turn of a conversation, whose earlier turns are rows of --history. The target answers it
greedily. The draft is not trained again: a window only hides the older tokens from it.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import fsspec
import numpy as np

from benchmarks.search_results import compare, save_result
from hs_assets.conversations.conversation import Message
from hs_assets.drafts.checkpoint_io import load_draft, with_window
from hs_assets.evaluation.answering import Answerer
from hs_assets.evaluation.compare import score_drafts
from hs_assets.evaluation.held_out import Prompt
from hs_assets.evaluation.statistics import steps_and_accepted
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.store.store import Store
from hs_assets.target.weights import read_parts
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.progress import Progress

ROOM_TOKENS = 2048  # beyond the longest history, for its last row, the prompt and the answer


def after_history(turns: list[Message], rows: list[list[Message]], tokens: int, tokenizer: ChatTokenizer) -> Prompt:
    """Return the prompt for `turns`, after as many of `rows` as add at least `tokens`."""
    shortest = len(tokenizer.prompt_ids(turns)) + tokens
    earlier = iter(rows)
    while len(ids := tokenizer.prompt_ids(turns)) < shortest:
        turns = next(earlier) + turns
    return Prompt(ids, str(tokens))


def read_rows(file: Path) -> list[list[Message]]:
    """Return the user's and the assistant's turns of each row."""
    with fsspec.open(str(file), "rt", compression="infer") as lines:
        conversations = [json.loads(line)["messages"] for line in lines]
    return [
        [{"role": turn["role"], "content": turn["content"]} for turn in turns if turn["role"] != "system"]
        for turns in conversations
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("draft", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--history", type=Path, required=True, help="JSON lines, each with `messages`")
    parser.add_argument("--report", type=Path, required=True, help="prompts to report on")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--contexts", type=int, nargs="+", default=[0, 1024, 4096], help="tokens of history")
    parser.add_argument("--windows", type=int, nargs="+", default=[128, 256, 512, 1024, 2048])
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        report = str(options.report.absolute())
        recipe = Recipe(
            file=Path(scratch, "long.yaml"),
            target={"model": options.model},
            datasets={"unused": {"path": report}},
            tokens={"max_length": max(options.contexts) + ROOM_TOKENS},
            evaluation={"prompts": report},
        )
        pipeline = Pipeline(recipe, Store(Path(scratch, "store")))
        pipeline.read_prompts()
        assert pipeline.prompts
        answerer = Answerer(recipe, pipeline.target, pipeline.inputs(), Progress(), pipeline.serves())
        target = read_parts(pipeline.target)
        draft = load_draft(str(options.draft), target)
        drafts = {"as it is": draft} | {f"window {size}": with_window(draft, target, size) for size in options.windows}
        questions = random.Random(0).sample(pipeline.prompts.rows, options.prompts)
        rows = read_rows(options.history)
        histories = [random.Random(number).sample(rows, len(rows)) for number in range(len(questions))]
        wanted = [
            (after_history(question.messages[:1], history, tokens, answerer.chat_tokenizer), 0)
            for tokens in options.contexts
            for question, history in zip(questions, histories, strict=True)
        ]
        accepted = score_drafts(answerer, list(drafts.values()), wanted, options.max_tokens, "answers")

        results = Path(scratch, "results.jsonl")
        for name, lengths in zip(drafts, accepted, strict=True):
            by_context = np.split(steps_and_accepted(lengths, draft.steps), len(options.contexts))
            counts = {f"after {tokens}": one.tolist() for tokens, one in zip(options.contexts, by_context, strict=True)}
            save_result(results, {"name": name}, counts)
        compare(results, dict.fromkeys(drafts, next(iter(drafts))))


if __name__ == "__main__":
    main()
