"""Takes hidden states out of vLLM's cache and hands them to the engine in this process. vLLM imports this by name.

vLLM makes one connector for its scheduler, which runs here, and one for each worker. The scheduler's keeps a
finished request's blocks until there is room for its states. The first worker's then gathers them, and they come
back with that step's output: as they are from a worker in this process, or through the host from another.
"""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)

from hs_assets.target.reference import find_decoder
from hs_assets.utils.device import upload
from hs_assets.utils.transfer import Transfer

CACHE_LAYER = "cache_only_layers"


@dataclass
class ReceiveBuffer:
    """Passes states from the scheduler's connector to the capture engine. Both run on one thread."""

    wanted: range = range(0)  # the keys that there is room for. Earlier ones are dropped, and later ones wait
    arrived: dict[int, tuple[np.ndarray, Tensor]] = field(default_factory=dict)  # token ids and states, by key
    activity: int = 0  # grows while vLLM computes or delivers


RECEIVE_BUFFER = ReceiveBuffer()


@dataclass
class FinishedRequest:
    """A request whose states wait in the cache."""

    key: int
    request_id: str
    input_ids: np.ndarray
    slots: np.ndarray  # where each computed token's states lie in the cache


@dataclass
class StatesMetadata(KVConnectorMetadata):
    """What the scheduler's connector asks of the workers in one step."""

    gather: list[FinishedRequest]
    release: set[str]  # the ids of the requests whose blocks can be freed
    process: tuple[str, int]  # the scheduler's host and process id


@dataclass
class StatesWorkerMetadata(KVConnectorWorkerMetadata):
    """What a worker's connector sends back with one step's output."""

    input_ids: dict[int, np.ndarray]
    states: Any  # a tensor by key, or the Transfer that becomes such a dict in the scheduler's process

    def aggregate(self, other: "StatesWorkerMetadata") -> "StatesWorkerMetadata":
        return StatesWorkerMetadata(self.input_ids | other.input_ids, self.states | other.states)


def use_final_norm(model: torch.nn.Module, num_layers: int) -> None:
    """Give this worker's connector the model's final norm, since vLLM extracts the last state before that norm."""
    get_kv_transfer_group().norm = find_decoder(model, num_layers)[2]


def _process() -> tuple[str, int]:
    return os.uname().nodename, os.getpid()


class StatesConnector(KVConnectorBase_V1, SupportsHMA):
    """A KV connector that reads hidden states from the cache layer of vLLM's `extract_hidden_states` method."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.norm: Any = None
        self._columns = vllm_config.kv_transfer_config.get_from_extra_config("columns", None)
        self._finished: list[FinishedRequest] = []
        self._cache: Tensor | None = None
        self._delivery: StatesWorkerMetadata | None = None
        # A hybrid target has several groups, each with its own blocks and its own block size.
        for number, group in enumerate(kv_cache_config.kv_cache_groups):
            if any(CACHE_LAYER in name for name in group.layer_names):
                self._group = number
                self._block_size = getattr(group, "kv_cache_spec", group).block_size  # on the group from 0.34 on
                break
        else:
            raise ValueError("its cache has no place for hidden states.")

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str:
        return "LBNHC"  # each token's states lie together

    # In the scheduler

    def request_finished_all_groups(self, request: Any, block_ids: tuple[list[int], ...]) -> tuple[bool, None]:
        key = (request.kv_transfer_params or {}).get("key", -1)
        if key < RECEIVE_BUFFER.wanted.start or not request.num_output_tokens:
            return False, None
        first = np.array(block_ids[self._group], np.int64) * self._block_size
        slots = (first[:, None] + np.arange(self._block_size)).ravel()
        computed = min(request.num_computed_tokens, len(request.prompt_token_ids))
        self._finished.append(
            FinishedRequest(key, request.request_id, np.array(request.prompt_token_ids), slots[:computed])
        )
        return True, None  # keep its blocks until `get_finished` names it

    def build_connector_meta(self, scheduler_output: Any) -> StatesMetadata:
        RECEIVE_BUFFER.activity += scheduler_output.total_num_scheduled_tokens
        due = [finished for finished in self._finished if finished.key < RECEIVE_BUFFER.wanted.stop]
        self._finished = [finished for finished in self._finished if finished.key >= RECEIVE_BUFFER.wanted.stop]
        gather = [finished for finished in due if finished.key in RECEIVE_BUFFER.wanted]
        return StatesMetadata(gather, {finished.request_id for finished in due}, _process())

    def update_connector_output(self, connector_output: Any) -> None:
        if delivery := connector_output.kv_connector_worker_meta:
            RECEIVE_BUFFER.activity += 1
            for key, input_ids in delivery.input_ids.items():
                states = delivery.states.pop(str(key))  # vLLM keeps the step's output for a while
                if key in RECEIVE_BUFFER.wanted:
                    RECEIVE_BUFFER.arrived[key] = input_ids, states

    def get_finished_count(self) -> int:
        return 1  # every worker of a tensor-parallel group has the same states, so only the first reports

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        return 0, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        pass

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        if get_tensor_model_parallel_rank() == 0:
            (self._cache,) = [cache for name, cache in kv_caches.items() if CACHE_LAYER in name]

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str] | None, None]:
        """Gather the states that are due, and return the requests whose blocks are free.

        They are free at once, since whatever overwrites them is queued on the device after the gather.
        """
        if self._cache is None or not self.has_connector_metadata():
            return None, None
        metadata = self._get_connector_metadata()
        if metadata.gather:
            states = {str(finished.key): self._gather(self._cache, finished.slots) for finished in metadata.gather}
            input_ids = {finished.key: finished.input_ids for finished in metadata.gather}
            self._delivery = StatesWorkerMetadata(
                input_ids, states if metadata.process == _process() else Transfer(states)
            )
        return metadata.release or None, None

    def build_connector_worker_meta(self) -> StatesWorkerMetadata | None:
        delivery = self._delivery
        self._delivery = None
        return delivery

    @torch.no_grad()
    def _gather(self, cache: Tensor, slots: np.ndarray) -> Tensor:
        """Return one request's states, with the final norm applied to the last.

        `cache` is [blocks, layers, block size, hidden], and its blocks may be fractions of the scheduler's.
        """
        block, offset = upload(np.stack(np.divmod(slots, cache.shape[2])), cache.device).to(cache.device)
        states = cache[block, :, offset]
        if self._columns > states.shape[1]:  # the top layer is wanted both before and after the norm
            states = torch.cat([states, states[:, -1:]], 1)
        normed = self.norm(states[:, -1].contiguous())
        states[:, -1] = normed[0] if isinstance(normed, tuple) else normed
        return states

    def shutdown(self) -> None:
        self._cache = self.norm = self._delivery = None

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
