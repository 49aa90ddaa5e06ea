"""The Dagster side: assets, the planner, automation, Kubernetes and the local run."""
