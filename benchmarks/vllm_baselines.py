"""Capture and generation as they are done with vLLM alone."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from hs_assets.engines.generation import GenerationRequest
from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.engines.vllm.runtime import start_vllm
from hs_assets.target.pin import Target
from hs_assets.tokens.chunks import StoredSample

ROWS_AT_ONCE = 256
FILE_SECONDS = 60  # the longest wait for one of the connector's files


def extraction(target: Target, layers: list[int]) -> dict[str, Any]:
    """Return the `speculative_config` with which vLLM keeps the states of these layers and the last one."""
    indices = [*(layer + 1 for layer in layers), target.pin.num_layers]
    return {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": indices}},
    }


def start_with_example_connector(target: Target, layers: list[int], max_length: int, folder: Path) -> Any:
    """Return a `vllm.LLM` whose own connector writes each prompt's states to a file in the folder."""
    arguments = {
        "enable_prefix_caching": False,
        "speculative_config": extraction(target, layers),
        "kv_transfer_config": {
            "kv_role": "kv_producer",
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_connector_extra_config": {"shared_storage_path": str(folder)},
        },
    }
    return start_vllm(target, "bfloat16", max_length + 1, arguments, "the baseline's arguments")


def capture_as_modelopt(llm: Any, samples: Sequence[StoredSample], folder: Path) -> None:
    """Run the rows in one call, turn each of the connector's files into a `.pt` in the folder, and sync."""
    vllm = import_vllm()
    from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as connector

    folder.mkdir(parents=True)
    prompts = [{"prompt_token_ids": sample.input_ids.tolist()} for sample in samples]
    outputs = llm.generate(prompts, vllm.SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
    for number, (sample, output) in enumerate(zip(samples, outputs, strict=True)):
        path = output.kv_transfer_params["hidden_states_path"]
        _step_until_written(llm, Path(path))
        tensors = connector.load_hidden_states(path)
        states = tensors["hidden_states"]
        assert len(states) == len(sample.input_ids)
        # Both views lie in one storage, which is therefore written once and without a copy.
        record = {
            "input_ids": tensors["token_ids"],
            "hidden_states": states[:, -1],
            "aux_hidden_states": states[:, :-1].flatten(1),
            "loss_mask": torch.tensor(sample.loss_mask),
        }
        torch.save(record, folder / f"{number}.pt")
        connector.cleanup_hidden_states(path)
    os.sync()


def _step_until_written(llm: Any, file: Path) -> None:
    """Step the engine until the file exists. In this process, it saves its last requests only in a further step."""
    deadline = time.monotonic() + FILE_SECONDS
    while not file.exists():
        if time.monotonic() > deadline:
            raise TimeoutError(f"vLLM's connector did not write {file}.")
        llm.llm_engine.step()
        time.sleep(0.001)


def generate(llm: Any, requests: Sequence[GenerationRequest]) -> int:
    """Return the number of tokens that one call of `vllm.LLM.generate` gives for the requests. It sets no seeds."""
    vllm = import_vllm()
    prompts = [{"prompt_token_ids": request.prompt_ids} for request in requests]
    sampling = [
        vllm.SamplingParams(
            temperature=request.temperature, top_p=request.top_p, max_tokens=request.max_tokens, detokenize=False
        )
        for request in requests
    ]
    return sum(len(output.outputs[0].token_ids) for output in llm.generate(prompts, sampling, use_tqdm=False))
