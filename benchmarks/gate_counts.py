"""Count what real drafts get accepted on many answers to each evaluation prompt, for `benchmarks.gate` to draw from.

    python -m benchmarks.gate_counts RECIPE OUT.csv NAME=FOLDER [NAME=FOLDER ...]

The recipe gives the target and `evaluation.prompts`. The answers and the scorer are the gate's, with transformers.
"""

import argparse
import csv
from pathlib import Path

from hs_assets.drafts.checkpoint_io import load_draft
from hs_assets.evaluation.answering import Answerer
from hs_assets.evaluation.held_out import given_prompts
from hs_assets.evaluation.statistics import steps_and_accepted
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.target.weights import read_parts
from hs_assets.utils.progress import Progress


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("drafts", nargs="+", metavar="NAME=FOLDER")
    parser.add_argument("--prompts", type=int, default=96)
    parser.add_argument("--answers", type=int, default=16, help="to each prompt")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    options = parser.parse_args()

    pipeline = Pipeline(load_recipe(options.recipe))
    answerer = Answerer(pipeline.recipe, pipeline.target, pipeline.inputs(), Progress(), serve=False)
    if not pipeline.prompts:
        parser.error("the recipe needs evaluation.prompts")
    prompts = given_prompts(pipeline.prompts.rows, answerer.chat_tokenizer, answerer.longest_prompt, options.prompts)
    parts = read_parts(pipeline.target)
    folders = dict(argument.split("=", 1) for argument in options.drafts)
    drafts = [load_draft(folder, parts) for folder in folders.values()]

    numbers = [(prompt, variant) for prompt in range(len(prompts)) for variant in range(options.answers)]
    generations = answerer.varied_answers([(prompts[n], variant) for n, variant in numbers], options.tokens, "answers")
    with answerer.predictor(generations, sorted({layer for draft in drafts for layer in draft.layers})) as predictor:
        counts = [steps_and_accepted(predictor.accepted_lengths(draft), draft.steps) for draft in drafts]
    with options.out.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["prompt", "answer", *(f"{name}_{kind}" for name in folders for kind in ("steps", "accepted"))])
        for row, key in enumerate(numbers):
            writer.writerow([*key, *(count for table in counts for count in table[row])])


if __name__ == "__main__":
    main()
