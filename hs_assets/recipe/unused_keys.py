"""Find keys that a recipe sets, but that have no effect beside its other keys.

Only a recipe's file is checked. Stored records and a training job's copy of the recipe hold every key, and must load.

Not listed here are keys that are part of a fingerprint, since removing one would recompute its stage, and the keys of a
section that the recipe switches off explicitly, as with `enabled: false`.
"""

from collections.abc import Iterator
from typing import Any

from hs_assets.recipe.data import AnswerSettings
from hs_assets.recipe.engines import reads_engine_args
from hs_assets.recipe.section import Section
from hs_assets.recipe.settings import Settings

Unused = Iterator[tuple[str, str]]  # each key, and the rest of the sentence "It has no effect ..."

TRAINING_ONLY_KEYS = ("weight", "chunk_rows", "skip_chunks", "max_lost", "synthesize")
VLLM_KEYS = ("engine_args", "float8", "replicas")  # of `answers`
FILE_KEYS = ("columns", "config", "split", "revision", "where", "window", "redact")


def unused_keys(settings: Settings, document: dict[str, Any]) -> Unused:
    """Yield each key that has no effect, with the reason. `document` is the YAML that `settings` was parsed from."""
    yield from _in_datasets(settings)
    yield from _in_answers(settings.answers)
    yield from _in_states(settings, document.get("states") or {})
    yield from _in_evaluation(settings)
    if not settings.release.push:
        yield from _changed(settings.release, "release", ("private",), "without release.push")


def _in_datasets(settings: Settings) -> Unused:
    synthesized = {label: dataset for label, dataset in settings.datasets.items() if dataset.synthesize}
    for label, dataset in synthesized.items():
        yield from _changed(dataset, f"datasets.{label}", FILE_KEYS, "with `synthesize`, which reads no file")
    if len(synthesized) == len(settings.datasets):
        yield from _changed(settings.answers, "answers", ("samples",), "on synthesized prompts, which get one answer")


def _in_answers(answers: AnswerSettings) -> Unused:
    if "regenerate" not in answers.model_fields_set:
        yield from _changed(answers, "answers", tuple(AnswerSettings.model_fields), "without `regenerate: true`")
    if not answers.regenerate:
        return
    if answers.url:
        yield from _changed(answers, "answers", ("engine", *VLLM_KEYS), "when the server at answers.url answers")
    else:
        yield from _changed(answers, "answers", ("api", "wait_seconds"), "without answers.url")
        if not reads_engine_args(answers.engine):
            yield from _changed(answers, "answers", VLLM_KEYS, f"with `engine: {answers.engine}`")


def _in_states(settings: Settings, written: dict[str, Any]) -> Unused:
    states = settings.states
    if states.keep:
        yield from _changed(states, "states", ("gpus", "buffer_gib"), "without `keep: false`")
    elif str(written.get("codec", states.codec)).strip().lower() != states.codec:  # parsing has replaced it
        yield "states.codec", "with `keep: false`, which stores no states"


def _in_evaluation(settings: Settings) -> Unused:
    evaluation = settings.evaluation
    if evaluation.prompts:
        reason = "on prompts, which are neither chunked nor trained on"
        yield from _changed(evaluation.prompts, "evaluation.prompts", TRAINING_ONLY_KEYS, reason)
    if evaluation.serve is False:
        reason = "with `serve: false`, which times nothing"
        yield from _changed(evaluation, "evaluation", ("draft_lengths",), reason)
        if evaluation.concurrency:  # `[]` asks for no timing, and gets none
            yield "evaluation.concurrency", reason


def _changed(section: Section, name: str, keys: tuple[str, ...], reason: str) -> Unused:
    """Yield those of the keys that differ from their defaults. A default that is written out misleads nobody."""
    changed = section.model_dump(include=set(keys), exclude_defaults=True)
    for key in changed:
        yield f"{name}.{key}", reason
