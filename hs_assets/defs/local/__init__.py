"""Dagster on one machine: its instance under HS_ASSETS_HOME, `hs-assets run` and `hs-assets ui`."""
