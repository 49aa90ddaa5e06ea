"""Scores several drafts on the same answers of one target, for `hs-assets compare`. It releases nothing."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from hs_assets.drafts.base import Draft
from hs_assets.drafts.checkpoint_io import load_draft
from hs_assets.evaluation.answering import Answerer
from hs_assets.evaluation.compare import score_drafts
from hs_assets.evaluation.held_out import Prompt
from hs_assets.evaluation.paired import difference
from hs_assets.evaluation.statistics import steps_and_accepted
from hs_assets.pipeline.evaluation_prompts import evaluation_prompts
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.registry.fit import TargetTraits, misfit
from hs_assets.registry.speeds import speedups
from hs_assets.registry.versions import DraftSpec
from hs_assets.registry.warm_start import VERSION, find_version, local_copy
from hs_assets.stages.worker import Worker
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Store
from hs_assets.target.weights import TargetParts, read_parts
from hs_assets.tools.evaluate import read_evaluation_prompts
from hs_assets.tools.gc_roots import folders_of_spec
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress

TAIL_RISK = 0.025  # on each side of a 95% interval


@dataclass(frozen=True)
class _Entry:
    """One of the compared drafts."""

    name: str
    source: DraftSpec | Path  # a version's inputs, or a folder from elsewhere


def compare(names: list[str], recipe: Path | None, timed: bool, progress: Progress) -> dict[str, Any]:
    """Return the object that `compare --json` prints. The first draft is the baseline of the others.

    A name is a recipe, `RECIPE@VERSION`, a version of `recipe`, or a folder. The target and the prompts are those of
    `recipe`, or else of the first recipe among the names. With `timed`, each draft is also timed, if vLLM serves here.
    """
    store = Store()
    files = [file for file, _ in map(_split, names) if os.path.isfile(file)]
    recipe = recipe or next(iter(files), None)
    if len(names) < 2 or not recipe:
        raise UserError("Name at least two drafts. If none of them is a recipe, give the target's with --recipe.")
    pipeline = Pipeline(load_recipe(recipe), store)
    _refuse_namesakes([pipeline, *(Pipeline(load_recipe(file), store) for file in files)])
    entries = [_find(name, pipeline) for name in names]
    read_evaluation_prompts(pipeline, progress)
    answerer = Answerer(pipeline.recipe, pipeline.target, pipeline.inputs(), progress, pipeline.serves())
    prompts = _prompts(pipeline, answerer, entries)
    parts = read_parts(pipeline.target)

    with ExitStack() as cleanup:
        folders = [_local_folder(entry, store, cleanup) for entry in entries]
        drafts = [_load(entry, folder, parts) for entry, folder in zip(entries, folders, strict=True)]
        counts = _counts(answerer, drafts, prompts)
        rows: list[dict[str, Any]] = []
        for entry, folder, draft, of_draft in zip(entries, folders, drafts, counts, strict=True):
            found = difference(of_draft, counts[0])
            is_timed = timed and answerer.serve and answerer.budget.concurrency
            rows.append(
                {
                    "name": entry.name,
                    "method": draft.method,
                    "draft_length": draft.steps,
                    "acceptance_length": found.candidate,
                    "change": found.change if rows else None,
                    "interval": list(found.bounds(TAIL_RISK)) if rows and found.degrees else None,
                    "speedups": _speedups(pipeline, entry, folder, draft, progress) if is_timed else {},
                    "cost": _cost(store, entry.source) if isinstance(entry.source, DraftSpec) else None,
                }
            )
    return {"target": pipeline.target.model, "prompts": len(counts[0]), "drafts": rows}


def _split(name: str) -> tuple[Path, str | None]:
    """Return the path in a name, and the version after its `@`."""
    path, _, version = name.rpartition("@")
    if path and VERSION.fullmatch(version):
        return Path(os.path.expanduser(path)), version
    return Path(os.path.expanduser(name)), None


def _refuse_namesakes(pipelines: list[Pipeline]) -> None:
    """Refuse a recipe whose name would lead to another recipe's versions."""
    for one, other in combinations(pipelines, 2):
        has_same_history = one.recipe.name == other.recipe.name and one.versions() == other.versions()
        if has_same_history and not one.recipe.file.samefile(other.recipe.file):
            raise UserError(
                f"{one.recipe.file} and {other.recipe.file} are both named '{one.recipe.name}', so both stand for the "
                "same versions. Give one a `name` of its own and run it, or name its draft's folder."
            )


def _find(name: str, pipeline: Pipeline) -> _Entry:
    """Return the draft that a name stands for. A recipe stands for its newest version."""
    path, wanted = _split(name)
    store = pipeline.store
    if os.path.isdir(path) and not wanted:
        return _Entry(name, path.absolute())
    if os.path.isfile(path):
        owner = Pipeline(load_recipe(path), store)
    elif VERSION.fullmatch(name):
        owner, wanted = pipeline, name
    else:
        raise UserError(f"{name} is no recipe, version or folder. Write one as recipe.yaml, recipe.yaml@v3 or v3.")
    owner.identity.refuse_namesake()
    versions = owner.versions()
    version = find_version(wanted, versions) if wanted else next(reversed(versions), None)
    if not version or not version.inputs.draft(store).committed():
        raise UserError(
            f"The store holds no draft of {name}. First run: hs-assets run {owner.recipe.file} --until draft"
        )
    if reason := misfit(store, version.inputs, TargetTraits.of_pin(pipeline.target.pin)):
        raise UserError(f"{name} cannot be scored on {pipeline.target.model}: {reason}.")
    return _Entry(f"{owner.recipe.name}@{version.name}", version.inputs)


def _prompts(pipeline: Pipeline, answerer: Answerer, entries: list[_Entry]) -> list[Prompt]:
    """Return the prompts to compare on. None of the versions was trained on a held-out one."""
    trained = [entry.source.draft(pipeline.store) for entry in entries if isinstance(entry.source, DraftSpec)]
    prompts = evaluation_prompts(pipeline, answerer, trained)
    if not prompts:
        raise UserError("No prompt passes the chat template and fits tokens.max_length. Give other evaluation.prompts.")
    return prompts


def _local_folder(entry: _Entry, store: Store, cleanup: ExitStack) -> Path:
    if isinstance(entry.source, Path):
        return entry.source
    return cleanup.enter_context(local_copy(entry.source.draft(store)))


def _load(entry: _Entry, folder: Path, parts: TargetParts) -> Draft:
    """Return the draft, set to its version's draft length, or else to its method's."""
    settings = entry.source.settings if isinstance(entry.source, DraftSpec) else None
    draft = load_draft(str(folder), parts, settings, entry.name)
    draft.steps = min(draft.steps, draft.max_steps or draft.steps)
    return draft


def _counts(answerer: Answerer, drafts: list[Draft], prompts: list[Prompt]) -> np.ndarray:
    """Return [drafts, prompts, 2]: steps and accepted tokens, on the answers that are long enough for every draft."""
    wanted = [(prompt, 0) for prompt in prompts]
    accepted = score_drafts(answerer, drafts, wanted, answerer.budget.max_tokens, "compare")
    counts = np.stack([steps_and_accepted(one, draft.steps) for one, draft in zip(accepted, drafts, strict=True)])
    is_counted = (counts[:, :, 0] > 0).all(0)
    if not is_counted.any():
        raise UserError("No answer is longer than a draft. Give other evaluation.prompts, or raise its max_tokens.")
    return counts[:, is_counted]


def _speedups(pipeline: Pipeline, entry: _Entry, folder: Path, draft: Draft, progress: Progress) -> dict[int, float]:
    """Return the draft's speed-up in vLLM at each concurrency, with the draft length that is fastest there."""
    inputs = pipeline.inputs()
    settings = inputs.settings.model_copy(update={"steps": draft.steps})
    report = Worker(progress).measure(pipeline, inputs.model_copy(update={"settings": settings}), folder, serve=True)
    if report.problems:
        raise UserError(f"{entry.name} failed in vLLM. {' '.join(report.problems)}")
    best: dict[int, float] = {}
    for row in speedups(report.speeds):
        if row["draft_length"]:
            best[row["concurrency"]] = max(best.get(row["concurrency"], 0), row["speedup"])
    return best


def _cost(store: Store, spec: DraftSpec) -> dict[str, Any]:
    """Return the tokens that a version's training took, and by stage the seconds of all its results still stored."""
    seconds = {}
    for folder in sorted(folders_of_spec(spec)):
        manifests = store.each(Artifact.committed, [Artifact(store, f"{folder}/{one.digest}") for one in spec.chunks])
        if any(manifests):
            seconds[folder.partition("/")[0]] = sum(manifest.seconds for manifest in manifests if manifest)
    training = spec.draft(store).manifest()
    return {"seconds": seconds | {"draft": training.seconds}, "trained_tokens": training.facts["tokens"]}
