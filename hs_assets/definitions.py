"""What workspace.yaml loads: the definitions of every recipe in HS_ASSETS_RECIPES."""

from hs_assets.defs.recipes import definitions_for
from hs_assets.recipe import recipes_folder

defs = definitions_for(recipes_folder())
