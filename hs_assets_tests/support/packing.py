import numpy as np

from hs_assets_tests.support.tiny import VOCABULARY


def relatives(*recipes):
    """Each sample is made of runs of tokens; equal letters give equal runs."""
    runs = {name: np.random.default_rng(ord(name)).integers(VOCABULARY, size=ord(name) - 80) for name in "abcxyz"}
    return [np.concatenate([runs[name] for name in recipe]) for recipe in recipes]
