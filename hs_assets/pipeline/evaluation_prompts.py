"""Chooses the prompts on which a recipe's drafts are measured. Importing this loads torch."""

from hs_assets.evaluation.answering import Answerer
from hs_assets.evaluation.held_out import Prompt, encoded_prompts, held_out_prompts
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.registry.eval_prompts import interleave
from hs_assets.store.artifacts import Artifact


def evaluation_prompts(pipeline: Pipeline, answerer: Answerer, drafts: list[Artifact]) -> list[Prompt]:
    """Return `evaluation.prompts`, or else the held-out prompts that none of these drafts was trained on."""
    count = answerer.budget.samples
    tokenizer = answerer.chat_tokenizer
    if pipeline.prompts:
        return answerer.prompts_that_fit(encoded_prompts(pipeline.prompts.rows, tokenizer), "first turns")
    datasets = held_out_prompts(pipeline.store, answerer.inputs, tokenizer, answerer.longest_prompt, count, drafts)
    return list(interleave(datasets.values()))[:count]
