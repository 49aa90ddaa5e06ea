"""Predict acceptance with the trainer's own forward pass, on the exported weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from hs_assets.drafts.method import Draft
from hs_assets.drafts.methods import WEIGHTS, load_draft
from hs_assets.evaluation.prediction import accepted_runs
from hs_assets.evaluation.reports import Report, commit_report
from hs_assets.hardware import default_device, draft_dtype, upload
from hs_assets.progress import Progress
from hs_assets.states.shards import Batch
from hs_assets.store.artifacts import Manifest, Writer
from hs_assets.store.store import Store
from hs_assets.target.weights import Head, TargetParts
from hs_assets.training.corpus import Corpus, pack
from hs_assets.training.feeds import Feed
from hs_assets.training.versions import Inputs

ROWS_AT_ONCE = 1024  # of full-vocabulary logits


def evaluate(
    store: Store, inputs: Inputs, target: TargetParts, progress: Progress, feed: Feed | None = None
) -> Manifest:
    corpus, device = Corpus(store, inputs, feed), default_device()
    dtype = draft_dtype(inputs.states.dtype, device)
    inputs.draft(store).open(WEIGHTS).close()  # checks it
    draft = load_draft(store.url(inputs.draft(store).folder()), target, inputs.settings).to(device, dtype)
    tokens = int(corpus.lengths[corpus.validation].sum())
    progress.start("evaluation", tokens, "tokens")
    with Writer(inputs.evaluation(store)) as writer:
        batches = corpus.read(
            pack(corpus.validation, corpus.lengths, 8192 if device.type == "cuda" else 1024), device, dtype
        )
        predicted = predict(draft, target.head.select(slice(None), device, dtype), batches, progress)
        report = Report(method=draft.method, hf_overrides=draft.target_overrides, tokens=tokens, predicted=predicted)
        return commit_report(report, writer, samples=len(corpus.validation))


@torch.no_grad()
def predict(draft: Draft, head: Head, batches: Iterable[Batch], progress: Progress) -> dict[str, Any]:
    """`per_position[k]` is the share of chains whose steps 0 to k were all the target's first choice.

    The target chooses from its whole vocabulary, so a token that the draft lacks is a miss.
    """
    accepted, started = [], []
    for batch in batches:
        proposals = draft.propose(batch)
        runs = accepted_runs(proposals, first_choices(head, batch, proposals.judges))
        accepted.append((runs[:, None] > np.arange(proposals.valid.shape[1])).sum(0))
        started.append(proposals.valid.sum(0))
        progress.advance(len(batch.input_ids))
    shares = np.sum(accepted, 0) / np.sum(started, 0).clip(1)
    return {"length": 1 + float(shares.sum()), "per_position": shares.tolist()}


def first_choices(head: Head, batch: Batch, rows: np.ndarray) -> np.ndarray:
    """[tokens]: the token that the target would choose after each of these rows, and -1 after the others."""
    rows, choices = np.unique(rows), np.full(len(batch.input_ids), -1)
    blocks = upload(rows, batch.states.device).split(ROWS_AT_ONCE)
    choices[rows] = torch.cat([head(batch.states[block, -1]).argmax(-1) for block in blocks]).cpu().numpy()
    return choices
