"""Runs the steps of the graph as Kubernetes Jobs."""
