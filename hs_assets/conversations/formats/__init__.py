"""Turn records into conversations, without knowing what file they came from. Nothing here imports `readers`."""
