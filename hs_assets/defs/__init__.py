"""The Dagster side: assets, the planner, local runs, automation and Kubernetes."""
