"""What workspace.yaml loads: the assets of every recipe in HS_ASSETS_RECIPES."""

import os
from pathlib import Path

from hs_assets.defs.recipes import definitions_for

defs = definitions_for(Path(os.environ.get("HS_ASSETS_RECIPES") or "recipes"))
