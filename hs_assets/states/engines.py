"""The table of engines."""

from hs_assets.recipe import StateSettings
from hs_assets.states.capture import Engine
from hs_assets.states.spec import StateSpec
from hs_assets.states.torch_engine import TorchEngine
from hs_assets.target.pin import Target


def load_engine(target: Target, spec: StateSpec, settings: StateSettings, max_length: int) -> Engine:
    return TorchEngine.load(target, spec)
