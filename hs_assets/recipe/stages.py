"""The table of stages. To add a stage, write its class in a module of stages/ and give it a line here.

The classes are named as text, so that a recipe can be checked, and `--help` printed, without importing them.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class StageInfo:
    """What a recipe needs to know of a stage."""

    stage_class: str  # "module:Class", a subclass of ChunkedStage or VersionedStage in stages/base.py
    uses_gpu: bool = False


# In the order in which they run. The chunked stages come first.
STAGE_TABLE = {
    "conversations": StageInfo("hs_assets.stages.chunked:ConversationsStage"),
    "answers": StageInfo("hs_assets.stages.chunked:AnswersStage", uses_gpu=True),
    "tokens": StageInfo("hs_assets.stages.chunked:TokensStage"),
    "states": StageInfo("hs_assets.stages.chunked:StatesStage", uses_gpu=True),
    "draft": StageInfo("hs_assets.stages.versioned:DraftStage", uses_gpu=True),
    "evaluation": StageInfo("hs_assets.stages.versioned:EvaluationStage", uses_gpu=True),
    "release": StageInfo("hs_assets.stages.versioned:ReleaseStage", uses_gpu=True),
}

# The keys of the settings under `cluster`. `source` is no stage, but has a pod.
ALL_STAGES = ("source", *STAGE_TABLE)
GPU_STAGES = tuple(name for name, info in STAGE_TABLE.items() if info.uses_gpu)
