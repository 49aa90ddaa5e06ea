"""Multi-token prediction (MTP) heads: the model, its decoder layer, and the layouts that vLLM serves."""
