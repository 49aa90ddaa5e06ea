"""The Dagster side: assets, the planner and local runs."""
