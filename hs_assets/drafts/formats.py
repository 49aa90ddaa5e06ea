"""What the configs of published drafts have in common."""

from hs_assets.drafts.base import Config
from hs_assets.target.weights import TargetParts
from hs_assets.utils.errors import UserError


def kind_of(config: Config) -> str:
    names = config.get("speculators_model_type") or config.get("architectures")
    return (" ".join(map(str, names)) if isinstance(names, list) else str(names)).lower()


def require_fit(config: Config, layers: list[int], target: TargetParts, name: str) -> None:
    """`layers` are ids, counted as a recipe counts them."""
    rope = {**config, **(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    if rope.get("partial_rotary_factor", 1) != 1 or config.get("hidden_act", "silu") != "silu":
        raise UserError(f"{name} has partial RoPE or another activation than SiLU, which cannot be trained or scored.")
    depth, hidden = target.config.num_hidden_layers, target.embedding.shape[1]
    if config.get("hidden_size") != hidden or not all(0 <= layer < depth for layer in layers):
        raise UserError(
            f"{name} was made for another target: it takes layers {layers} of width {config.get('hidden_size')}, "
            f"and this one has {depth} of width {hidden}."
        )
