apiVersion: v2
name: hs-assets
description: Dagster with the hs-assets graph, which runs each chunk of hidden states as a GPU Job.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
