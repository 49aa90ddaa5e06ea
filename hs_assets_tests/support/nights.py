"""A recipe that is run night after night, without Dagster."""

import torch

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.release import gate
from hs_assets.stages.worker import Worker
from hs_assets.training.replay import ReplayPlan
from hs_assets_tests.support.tiny import make_model, make_tokenizer

DRAFT = {"epochs": 4, "batch_tokens": 256, "learning_rate": 0.005, "vocab_size": 512}
STRICT = {"tolerance": 0.01, "min_length": 1.2}  # the defaults, which other tests lift


def fit(model, tokenizer, rows):
    """Train the model to write these rows' answers."""
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.003)
    for row in rows:
        turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        ids = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def fitted_target(folder, rows, config=None):
    """One that would write these answers itself."""
    model, tokenizer = make_model(config), make_tokenizer()
    fit(model, tokenizer, rows[:80])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_recipe(project, draft=None, evaluation=None, **sections):
    evaluation = {"validation_share": 0.25, "serve": False, **(evaluation or {})}
    sections.setdefault("dataset", {"chunk_rows": 64, "max_lost": 1})
    return project.recipe(draft=DRAFT | (draft or {}), evaluation=evaluation, **sections)


def planned(project, from_scratch=False):
    return Pipeline(project.capture().recipe, from_scratch=from_scratch).version()


def finish(project, version, name="demo"):
    pipeline, worker = project.pipeline(name), Worker()
    worker.draft(pipeline, version.inputs)
    worker.evaluation(pipeline, version.inputs)
    return gate.release(pipeline, version, worker.answerer)[1]


def night(project, from_scratch=False):
    return finish(project, planned(project, from_scratch))


def diverge(patch):
    """Refreshes get a rate that climbs the loss, with nothing in the recipe to show it."""
    patch.setattr(ReplayPlan, "lr_multiplier", lambda *_: -2)
