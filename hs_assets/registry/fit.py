"""Whether a version's draft can be served with a target."""

from dataclasses import dataclass

from hs_assets.registry.versions import DraftSpec
from hs_assets.store import paths
from hs_assets.store.store import Store
from hs_assets.target.pin import Pin


@dataclass(frozen=True)
class TargetTraits:
    """What a draft depends on in its target."""

    weights: str
    tokenizer: str
    num_layers: int
    hidden_size: int

    @classmethod
    def of_pin(cls, pin: Pin) -> "TargetTraits":
        return cls(pin.weights, pin.tokenizer, pin.num_layers, pin.hidden_size)

    @classmethod
    def of_inputs(cls, inputs: DraftSpec) -> "TargetTraits":
        states = inputs.states
        return cls(states.weights, inputs.tokens.tokenizer, states.num_layers, states.hidden_size)


def misfit(store: Store, inputs: DraftSpec, target: TargetTraits) -> str | None:
    """Return why a draft made from these inputs does not fit the target, or None if it does.

    A draft fits later weights of the same shape and vocabulary, such as a fine-tune, though it may be accepted less.
    """
    trained_on = TargetTraits.of_inputs(inputs)
    if trained_on.weights == target.weights:
        return None
    if (trained_on.num_layers, trained_on.hidden_size) != (target.num_layers, target.hidden_size):
        return (
            f"it was made for a target of {trained_on.num_layers} layers and hidden size {trained_on.hidden_size}, "
            f"not one of {target.num_layers} layers and hidden size {target.hidden_size}"
        )
    if not same_vocabulary(store, trained_on.tokenizer, target.tokenizer):
        return "it was made for a target with other weights and another tokenizer"
    pins = store.read_all(paths.target_pin, Pin).values()
    shapes = {pin.shape for pin in pins if pin.shape and pin.weights in (trained_on.weights, target.weights)}
    if len(shapes) > 1:
        return "it was made for a target with another vocabulary size, or other sizes of its attention or MLP"
    return None


def same_vocabulary(store: Store, one: str, other: str) -> bool:
    """Return whether the tokenizers with these fingerprints are known to give each token the same id."""
    if one == other:
        return True
    pins = store.read_all(paths.target_pin, Pin).values()
    vocabularies = {pin.tokenizer: pin.vocabulary for pin in pins if pin.vocabulary}
    return one in vocabularies and vocabularies[one] == vocabularies.get(other)
