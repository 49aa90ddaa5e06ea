"""Starts one node's part of a draft's training: its ranks and, for online training, the engines that serve them."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from hs_assets.engines.capture import CaptureEngine
from hs_assets.engines.table import load_capture_engine
from hs_assets.recipe import Recipe
from hs_assets.recipe.engines import expected_engine
from hs_assets.registry.versions import DraftSpec
from hs_assets.store.store import Store
from hs_assets.target.pin import Target, pin_target
from hs_assets.target.weights import read_parts
from hs_assets.training.distributed import SINGLE_RANK, Ranks
from hs_assets.training.loader import Loader
from hs_assets.training.online import InProcessProvider, OnlineLoader, buffer_tokens
from hs_assets.training.remote_engines import RemoteProvider, serve
from hs_assets.training.trainer import train
from hs_assets.utils.device import VISIBLE_GPUS_VARIABLE, visible_gpus
from hs_assets.utils.environment import LOOPBACK
from hs_assets.utils.errors import UserError, first_line
from hs_assets.utils.memory import is_out_of_memory
from hs_assets.utils.processes import ForwardedProgress, ProcessSupervisor
from hs_assets.utils.progress import Progress
from hs_assets.utils.signals import on_sigterm

PEER_TIMEOUT = timedelta(hours=1)  # another rank may be loading a target or saving a checkpoint

PackedJob = tuple[str, Recipe, DraftSpec]  # the store's URL comes first


@dataclass(frozen=True)
class TrainingJob:
    """Everything that a process needs to take part in training one draft."""

    store: Store
    recipe: Recipe
    target: Target
    inputs: DraftSpec

    @property
    def is_online(self) -> bool:
        """Whether the states are computed during training. A version pinned to quantized states needs stored ones."""
        return not self.recipe.states.keep and self.inputs.states.codec == "bf16"

    @property
    def buffer_bytes(self) -> float:
        return self.recipe.states.buffer_gib * 2**30

    def packed(self) -> PackedJob:
        """Return the job in a form that can be sent to a child process."""
        return self.store.url(""), self.recipe, self.inputs

    @classmethod
    def unpack(cls, url: str, recipe: Recipe, inputs: DraftSpec) -> "TrainingJob":
        """Rebuild the job in a child process, which opens the store and watches the target for changes by itself."""
        store = Store(url)
        target = pin_target(recipe, store)
        if target.pin.weights != inputs.states.weights:
            raise UserError(f"{target.model} changed during the run. Run again to catch up.")
        return cls(store, recipe, target, inputs)

    def load_engine(self, shares_gpu: bool, progress: Progress | None = None) -> CaptureEngine:
        """Load the target in this process. `shares_gpu` says whether it must leave memory for a rank."""
        max_length = self.inputs.tokens.max_length
        return load_capture_engine(
            self.target, self.inputs.states, self.recipe.states, max_length, progress, shares_gpu
        )

    @contextmanager
    def online_loader(
        self, progress: Progress, local_ranks: int, remote: RemoteProvider | None
    ) -> Iterator[Loader | None]:
        """Yield the loader for online training, or None if states are stored. Without `remote`, load an engine here."""
        buffer_bytes = self.buffer_bytes / local_ranks
        if not self.is_online:
            yield None
        elif remote:
            yield OnlineLoader(self.store, self.inputs, remote, buffer_bytes)
        else:
            with closing(self.load_engine(shares_gpu=True, progress=progress)) as engine:
                yield OnlineLoader(self.store, self.inputs, InProcessProvider(engine), buffer_bytes)


@dataclass(frozen=True)
class Node:
    """One of the machines that train a draft."""

    ranks: int  # on each node
    index: int = 0
    count: int = 1
    rendezvous: tuple[str, int] | None = None  # the host and port of the first node, if there are several

    @property
    def world_size(self) -> int:
        return self.ranks * self.count


def local_node(recipe: Recipe, progress: Progress) -> Node:
    """Return this machine, with the recipe's ranks up to its number of GPUs or cores. Fewer give the same draft."""
    wanted = recipe.cluster.ranks
    ranks = min(wanted, torch.cuda.device_count() or os.cpu_count() or 1)
    if ranks < wanted:
        progress.say(f"This machine has room for {ranks} of the {wanted} ranks that cluster.gpus.draft asks for")
    return Node(ranks)


@contextmanager
def rendezvous_at(host: str) -> Iterator[tuple[str, int]]:
    """Listen for the ranks of all nodes, and yield the host and port. By itself, torch would listen on all hosts."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    server = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    yield host, port
    del server


def launch(job: TrainingJob, node: Node, progress: Progress) -> None:
    """Run this node's part of the training. A single rank that needs no separate engine runs in this process."""
    engine_groups = engine_gpus(job.recipe, node) if job.is_online else []
    if node.world_size == 1 and not engine_groups:
        _train(job, SINGLE_RANK, 1, None, progress)
        return
    _require_gpus(job.recipe, node, engine_groups)
    processes = node.ranks + len(engine_groups)
    with (
        tempfile.TemporaryDirectory(prefix="hs-") as folder,
        ProcessSupervisor(progress) as supervisor,
        on_sigterm(supervisor.stop),
    ):
        addresses = [f"{folder}/engine-{number}" for number in range(len(engine_groups))]
        for address, group in zip(addresses, engine_groups, strict=True):
            with socket.create_server(address, family=socket.AF_UNIX, backlog=1024) as listener:
                name = f"The engine on GPU {group[0]}"
                variables = _child_variables(group, processes)
                shares_gpu = min(group) < node.ranks
                supervisor.start(name, variables, _run_engine, job.packed(), listener, shares_gpu, serves=True)
        supervisor.wait_until_ready()  # vLLM measures the free memory, which a starting rank would change

        for local_rank in range(node.ranks):
            rank = node.index * node.ranks + local_rank
            variables = _child_variables([local_rank], processes)
            if not node.rendezvous or node.rendezvous[0].startswith("127."):
                variables |= LOOPBACK
            supervisor.start(f"Rank {rank}", variables, _run_rank, job.packed(), node, rank, folder, addresses)
        supervisor.wait()


def engine_gpus(recipe: Recipe, node: Node) -> list[list[int]]:
    """Return the GPUs of each engine that needs a separate process, or [] if the ranks can run the engine themselves.

    vLLM needs the process group for itself, so it can share a process only with a rank that is alone. It also patches
    the target's transformers classes, so it cannot share one with a draft that runs those.
    """
    per_engine = recipe.gpus("states") or 1
    gpus = recipe.states.gpus
    if gpus and len(gpus) % per_engine:
        raise UserError(
            f"{recipe.file}: an engine takes {per_engine} GPUs, so states.gpus must name a multiple of {per_engine}."
        )
    if not gpus:
        fits_in_any_rank = per_engine == 1 and not expected_engine(recipe.states.engine).needs_own_process
        fits_in_only_rank = node.world_size == 1 and not recipe.draft.method.uses_target_classes
        if fits_in_any_rank or fits_in_only_rank:
            return []
        gpus = list(range(max(node.ranks, per_engine)))
    return [gpus[start : start + per_engine] for start in range(0, len(gpus) - per_engine + 1, per_engine)]


def join_process_group(rendezvous: dist.Store, rank: int, size: int, parallel: str) -> Ranks:
    """Join the process group. gloo carries tensors on the host, and NCCL those on the one GPU that a rank sees."""
    rendezvous.set_timeout(PEER_TIMEOUT)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=rendezvous, rank=rank, world_size=size, timeout=PEER_TIMEOUT)
    return Ranks(rank, size, parallel)


def _require_gpus(recipe: Recipe, node: Node, engine_groups: list[list[int]]) -> None:
    available = len(visible_gpus())
    highest = max([node.ranks - 1, *map(max, engine_groups)])
    if available and highest >= available:
        raise UserError(f"{recipe.file}: training needs GPU {highest}, but there are {available}. Fix states.gpus.")


def _child_variables(gpu_numbers: list[int], processes: int) -> dict[str, str]:
    """Return the environment variables that give a child process these GPUs and its share of the CPU's threads."""
    gpus = visible_gpus()
    visible = ",".join(gpus[number] for number in gpu_numbers) if gpus else ""
    threads = os.environ.get("OMP_NUM_THREADS") or max(1, torch.get_num_threads() // processes)
    return {VISIBLE_GPUS_VARIABLE: visible, "OMP_NUM_THREADS": str(threads)}


def _run_engine(packed: PackedJob, listener: socket.socket, shares_gpu: bool, progress: ForwardedProgress) -> None:
    job = TrainingJob.unpack(*packed)
    engine = job.load_engine(shares_gpu, progress)
    tempfile.tempdir = os.path.dirname(listener.getsockname())  # so that a killed engine leaves no socket behind
    progress.ready()
    serve(engine, listener, buffer_tokens(job.inputs.states, job.buffer_bytes))


def _run_rank(
    packed: PackedJob, node: Node, rank: int, folder: str, addresses: list[str], progress: ForwardedProgress
) -> None:
    job = TrainingJob.unpack(*packed)
    progress.counts = rank == 0
    ranks = SINGLE_RANK
    if node.world_size > 1:
        ranks = join_process_group(_rendezvous_store(node, folder), rank, node.world_size, job.recipe.cluster.parallel)
    remote = RemoteProvider(addresses, first=rank) if addresses else None
    _train(job, ranks, node.ranks, remote, progress)


def _rendezvous_store(node: Node, folder: str) -> dist.Store:
    if node.rendezvous:
        return dist.TCPStore(*node.rendezvous, timeout=PEER_TIMEOUT)
    return dist.FileStore(f"{folder}/ranks")


def _train(job: TrainingJob, ranks: Ranks, local_ranks: int, remote: RemoteProvider | None, progress: Progress) -> None:
    try:
        parts = read_parts(job.target)  # first, because it runs the target's class, which a running vLLM would share
        with job.online_loader(progress, local_ranks, remote) as loader:
            train(job.store, job.inputs, parts, progress, loader, ranks)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        fix = "Set cluster.parallel: fsdp with a larger cluster.gpus.draft, or make the draft smaller"
        if job.is_online:
            fix += ", or give the engine other GPUs in states.gpus"
        raise UserError(f"The draft and its optimizer do not fit the device: {first_line(error)} {fix}.") from None
