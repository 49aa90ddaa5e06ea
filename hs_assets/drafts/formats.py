"""Reads and checks the keys that the configs of published drafts have in common."""

from hs_assets.drafts.base import Config
from hs_assets.target.weights import TargetParts
from hs_assets.utils.errors import UserError


def declared_type(config: Config) -> str:
    """Return, in lower case, the config's speculators model type or else its architectures."""
    names = config.get("speculators_model_type") or config.get("architectures")
    if isinstance(names, list):
        names = " ".join(map(str, names))
    return str(names).lower()


def require_compatible(config: Config, layers: list[int], target: TargetParts, name: str) -> None:
    """Raise `UserError` if the draft is unsupported or made for another target. `layers` count as in a recipe."""
    rope = {**config, **(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    if rope.get("partial_rotary_factor", 1) != 1 or config.get("hidden_act", "silu") != "silu":
        raise UserError(f"{name} has partial RoPE or an activation other than SiLU, which cannot be trained or scored.")
    depth = target.config.num_hidden_layers
    hidden_size = target.embedding.shape[1]
    if config.get("hidden_size") != hidden_size or not all(0 <= layer < depth for layer in layers):
        raise UserError(
            f"{name} was made for another target: it takes layers {layers} of width {config.get('hidden_size')}, "
            f"and this one has {depth} of width {hidden_size}."
        )
