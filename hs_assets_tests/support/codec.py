import torch


def awkward_states(tokens, hidden, seed=0, size=1.0):
    """Like a real model's: off-centre channels of very different widths, and a huge first token."""
    generator = torch.Generator().manual_seed(seed)
    widths, centres = torch.randn(2, 4, hidden, generator=generator)
    states = torch.randn(tokens, 4, hidden, generator=generator) * widths.exp() + centres * 3
    states[0, :, 0] = 25_000
    return states * size


def round_trip(codec, states):
    calibration = codec.calibrate(states)
    encoded = codec.encode(states, calibration)
    which = torch.ones(len(states), dtype=torch.long, device=states.device)
    return encoded, codec.decode(encoded, torch.stack([calibration * 2, calibration]), which, torch.float32)


def errors(states, decoded):
    return ((decoded - states).norm(dim=-1) / states.norm(dim=-1)).mean(0)
