"""The vllm engine, which runs the target in vLLM, with its scheduler in this process."""
