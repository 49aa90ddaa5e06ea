"""Chooses an engine from the table in `recipe/engines.py`, and loads it to capture states or to generate."""

import importlib
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from typing import cast

from hs_assets.engines.base import EngineModule, EngineSetup, Task
from hs_assets.engines.capture import CaptureEngine
from hs_assets.engines.generation import GenerationEngine, GenerationOptions
from hs_assets.engines.openai import OpenAIEngine
from hs_assets.engines.suitability import is_plain_and_fits
from hs_assets.recipe import Recipe
from hs_assets.recipe.engines import AUTO, ENGINES, candidates
from hs_assets.recipe.states import StateSettings
from hs_assets.store.specs import StateSpec
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress

SECTIONS = {Task.CAPTURE: "states", Task.GENERATION: "answers"}  # of the recipe, whose `engine` key chooses


def choose_engine(
    choice: str, setup: EngineSetup, task: Task, model_changes: Collection[str] = ()
) -> tuple[str, str | None]:
    """Return the name of the first engine that `choice` allows and that supports the task, and why one was skipped.

    `model_changes` names those of the `engine_args` that change the model. Raises UserError if no engine is left.
    """
    names = candidates(choice, changes_model=bool(model_changes))
    first_reason = None
    for name in names:
        reason = _why_unsupported(name, setup, task)
        if reason is None:
            return name, first_reason
        first_reason = first_reason or reason
    if model_changes:
        raise UserError(f"{setup.key}.{min(model_changes)} needs the {names[0]} engine, but {first_reason}.")
    key = f"{SECTIONS[task]}.engine"
    raise UserError(f"{key} is {choice}, but {first_reason}. Set {key}: auto.")


def load_capture_engine(
    target: Target,
    spec: StateSpec,
    settings: StateSettings,
    max_length: int,
    progress: Progress | None = None,
    beside_trainer: bool = False,
) -> CaptureEngine:
    """Return the engine that the `states` section asks for. With `beside_trainer`, it leaves room on its GPU."""
    progress = progress or Progress()
    setup = EngineSetup(target, spec.dtype, max_length, settings.engine_args, "states.engine_args")
    reason: str | None
    if settings.engine == AUTO and settings.keep and is_plain_and_fits(setup):
        name, reason = "torch", "it finishes sooner than vLLM on this target"
    else:
        name, reason = choose_engine(settings.engine, setup, Task.CAPTURE, settings.model_changes)
    progress.say(_loading_message(name, Task.CAPTURE, reason))
    engine = _module(name).load_capture(setup, spec, beside_trainer)
    progress.loaded()
    return engine


@contextmanager
def open_generation_engine(
    recipe: Recipe, target: Target, max_length: int, rows: int, progress: Progress | None = None, processes: int = 1
) -> Iterator[GenerationEngine]:
    """Yield the engine that the `answers` section asks for, or the server at its URL, to answer this many rows."""
    settings = recipe.answers
    if settings.url:
        with closing(OpenAIEngine(settings, recipe.target)) as server:
            server.connect()
            yield server
        return
    progress = progress or Progress()
    setup = EngineSetup(target, recipe.target.dtype, max_length, *recipe.engine_args("answers"))
    name, reason = choose_engine(settings.engine, setup, Task.GENERATION, recipe.answer_model_changes)
    progress.say(_loading_message(name, Task.GENERATION, reason))
    replicas = settings.replicas
    if not replicas and "answers" in recipe.cluster.memory:  # the pod's limit may leave no room for more processes
        replicas = 1
    options = GenerationOptions(settings.concurrency, replicas, settings.float8, rows, processes)
    with closing(_module(name).load_generation(setup, options, progress)) as engine:
        progress.loaded()
        yield engine


def _module(name: str) -> EngineModule:
    return cast(EngineModule, importlib.import_module(ENGINES[name].module))


def _why_unsupported(name: str, setup: EngineSetup, task: Task) -> str | None:
    if not ENGINES[name].installed:
        return f"no {ENGINES[name].title} is installed for this machine's device"
    return _module(name).why_unsupported(setup, task)


def _loading_message(name: str, task: Task, reason: str | None = None) -> str:
    because = f", because {reason}" if reason else ""
    return f"Loading the target in the {name} engine to {task.value}{because}"
