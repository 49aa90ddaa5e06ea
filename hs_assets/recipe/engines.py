"""The table of engines, which run the target to capture its hidden states or to generate answers.

It lies here, and names each module as a string, so that a recipe can be checked without importing torch.
`engines/base.py` says what an engine's module defines, and `engines/table.py` loads it.
"""

import importlib.util
from dataclasses import dataclass

AUTO = "auto"


@dataclass(frozen=True)
class EngineInfo:
    """What is known about an engine before it is imported."""

    module: str
    package: str  # the library that it needs, by its name for import and for pip
    title: str  # that library's name in messages
    reads_engine_args: bool = False
    needs_own_process: bool = False  # it cannot run in a process that belongs to a trainer's process group
    serves_drafts: bool = False  # it can run speculative decoding, so the evaluation can measure a draft in it

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


# In order of preference: `auto` is the first that is installed and supports the target.
ENGINES = {
    "vllm": EngineInfo(
        "hs_assets.engines.vllm.engine",
        "vllm",
        "vLLM",
        reads_engine_args=True,
        needs_own_process=True,
        serves_drafts=True,
    ),
    "torch": EngineInfo("hs_assets.engines.torch.engine", "transformers", "transformers"),
}


def candidates(choice: str, changes_model: bool = False) -> list[str]:
    """Return the names of the engines that a recipe's `engine` key allows, in order of preference.

    If `engine_args` change the model, as `quantization` does, `auto` leaves out the engines that would ignore them.
    """
    if choice != AUTO:
        return [choice]
    return [name for name, engine in ENGINES.items() if engine.reads_engine_args or not changes_model]


def reads_engine_args(choice: str) -> bool:
    """Return whether `engine_args` can have an effect under this value of an `engine` key."""
    return any(ENGINES[name].reads_engine_args for name in candidates(choice))


def expected_engine(choice: str, changes_model: bool = False) -> EngineInfo:
    """Return the first candidate that is installed, or the first candidate if none is. The target is not consulted."""
    engines = [ENGINES[name] for name in candidates(choice, changes_model)]
    return next((engine for engine in engines if engine.installed), engines[0])


def serving_engine() -> EngineInfo:
    """Return the engine that `evaluation.serve` needs."""
    return next(engine for engine in ENGINES.values() if engine.serves_drafts)
