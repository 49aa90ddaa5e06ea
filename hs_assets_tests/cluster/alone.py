"""Make a recipe's states and version, and save to a file the draft that one rank trains. Prints its fingerprint."""

import sys
from pathlib import Path

import torch

from hs_assets_tests.support.project import Project
from hs_assets_tests.support.training import trained

if __name__ == "__main__":
    recipe = Path(sys.argv[1])
    pipeline = Project(recipe.parent, None).capture(recipe.stem)
    inputs = pipeline.version().inputs
    torch.save(trained(pipeline, inputs), sys.argv[2])
    print(inputs.fingerprint)
