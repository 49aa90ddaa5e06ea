"""Start one node's part of a draft's training: its ranks, and the engines that feed them if no states are kept."""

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
from hs_assets.engines.vllm.installation import vllm_installed
from hs_assets.recipe import Recipe
from hs_assets.registry.versions import DraftSpec
from hs_assets.store.store import Store
from hs_assets.target.pin import Target, pin_target
from hs_assets.target.weights import read_parts
from hs_assets.training.distributed import ALONE, Ranks
from hs_assets.training.loader import Feed
from hs_assets.training.online import InProcessProvider, OnlineLoader, held_tokens
from hs_assets.training.remote_engines import Remote, serve
from hs_assets.training.trainer import train
from hs_assets.utils.device import VISIBLE_GPUS_VARIABLE, visible_gpus
from hs_assets.utils.environment import LOOPBACK
from hs_assets.utils.errors import UserError, first_line
from hs_assets.utils.memory import is_out_of_memory
from hs_assets.utils.processes import ForwardedProgress, ProcessSupervisor
from hs_assets.utils.progress import Progress
from hs_assets.utils.signals import on_sigterm

PATIENCE = timedelta(hours=1)  # for a peer, which may be loading a target or saving a checkpoint

Packed = tuple[str, Recipe, DraftSpec]


@dataclass(frozen=True)
class TrainingJob:
    store: Store
    recipe: Recipe
    target: Target
    inputs: DraftSpec

    @property
    def live(self) -> bool:
        """A version that was pinned to coarser states needs those."""
        return not self.recipe.states.keep and self.inputs.states.codec == "bf16"

    @property
    def buffer_bytes(self) -> float:
        return self.recipe.states.buffer_gib * 2**30

    def packed(self) -> Packed:
        return self.store.url(""), self.recipe, self.inputs

    @classmethod
    def unpack(cls, url: str, recipe: Recipe, inputs: DraftSpec) -> "TrainingJob":
        """In another process, which opens the store and watches the target for itself."""
        target = pin_target(recipe, store := Store(url))
        if target.pin.weights != inputs.states.weights:
            raise UserError(f"{target.model} changed during the run. Run again to catch up.")
        return cls(store, recipe, target, inputs)

    def engine(self, shares_card: bool, progress: Progress | None = None) -> CaptureEngine:
        max_length = self.inputs.tokens.max_length
        return load_capture_engine(
            self.target, self.inputs.states, self.recipe.states, max_length, progress, shares_card
        )

    @contextmanager
    def feed(self, progress: Progress, ranks_here: int = 1, engines: Remote | None = None) -> Iterator[Feed | None]:
        """None where states are stored. Given no `engines`, it loads one in this process."""
        if not self.live:
            yield None
        elif engines:
            yield OnlineLoader(self.store, self.inputs, engines, self.buffer_bytes / ranks_here)
        else:
            with closing(self.engine(shares_card=True, progress=progress)) as engine:
                yield OnlineLoader(self.store, self.inputs, InProcessProvider(engine), self.buffer_bytes / ranks_here)


@dataclass(frozen=True)
class Node:
    ranks: int  # on each
    index: int = 0
    count: int = 1
    meeting: tuple[str, int] | None = None  # where the first node listens, if there are several


def local_node(recipe: Recipe, progress: Progress) -> Node:
    """As many of the ranks that the recipe asks for as there are GPUs, or else cores. The draft is the same."""
    wanted = recipe.cluster.ranks
    if (ranks := min(wanted, torch.cuda.device_count() or os.cpu_count() or 1)) < wanted:
        progress.say(f"This machine has room for {ranks} of the {wanted} ranks that cluster.gpus.draft asks for")
    return Node(ranks)


@contextmanager
def rendezvous_at(host: str) -> Iterator[tuple[str, int]]:
    """Listen for the ranks of all nodes, on that address alone. By itself torch would listen on all."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    server = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    yield host, port
    del server


def launch(job: TrainingJob, node: Node, progress: Progress) -> None:
    """One rank that needs no engine apart trains in this process."""
    groups = engine_gpus(job.recipe, node) if job.live else []
    if node.ranks * node.count == 1 and not groups:
        return _train(job, ALONE, 1, None, progress)
    gpus = visible_gpus()
    if gpus and (last := max([node.ranks - 1, *map(max, groups)])) >= len(gpus):
        raise UserError(f"{job.recipe.file}: training needs GPU {last}, but there are {len(gpus)}. Mend states.gpus.")

    def sees(numbers: list[int]) -> dict[str, str]:
        threads = os.environ.get("OMP_NUM_THREADS") or max(1, torch.get_num_threads() // (node.ranks + len(groups)))
        return {
            VISIBLE_GPUS_VARIABLE: ",".join(gpus[number] for number in numbers) if gpus else "",
            "OMP_NUM_THREADS": str(threads),
        }

    with (
        tempfile.TemporaryDirectory(prefix="hs-") as folder,
        ProcessSupervisor(progress) as children,
        on_sigterm(children.stop),
    ):
        addresses = [f"{folder}/engine-{number}" for number in range(len(groups))]
        for address, group in zip(addresses, groups, strict=True):
            with socket.create_server(address, family=socket.AF_UNIX, backlog=1024) as listener:
                arguments = job.packed(), listener, min(group) < node.ranks
                name = f"The engine on GPU {group[0]}"
                children.start(name, sees(group), _engine, *arguments, serves=True)
        children.wait_until_ready()  # vLLM measures the free memory, which a rank would be changing
        local = not node.meeting or node.meeting[0].startswith("127.")
        for number in range(node.ranks):
            rank, own = node.index * node.ranks + number, sees([number]) | (LOOPBACK if local else {})
            children.start(f"Rank {rank}", own, _rank, job.packed(), node, rank, folder, addresses)
        children.wait()


def engine_gpus(recipe: Recipe, node: Node) -> list[list[int]]:
    """The GPUs of each engine that needs a process of its own. None does where each rank can hold one.

    Among several ranks, none can hold vLLM, which wants the process group for itself. Nor can an MTP trainer,
    which runs the transformers classes that vLLM changes.
    """
    size, engine, gpus = recipe.gpus("states") or 1, recipe.states.engine, recipe.states.gpus
    if gpus and len(gpus) % size:
        raise UserError(f"{recipe.file}: an engine takes {size} GPUs, so states.gpus must name a multiple of {size}.")
    in_ranks = size == 1 and (engine == "torch" or (engine == "auto" and not vllm_installed()))
    alone = node.ranks * node.count == 1 and recipe.draft.type != "mtp"
    if not gpus and (in_ranks or alone):
        return []
    gpus = gpus or list(range(max(node.ranks, size)))
    return [gpus[start : start + size] for start in range(0, len(gpus) - size + 1, size)]


def _engine(packed: Packed, listener: socket.socket, shares_card: bool, progress: ForwardedProgress) -> None:
    job = TrainingJob.unpack(*packed)
    engine = job.engine(shares_card, progress)
    tempfile.tempdir = os.path.dirname(listener.getsockname())  # so that a killed engine leaves no socket behind
    progress.ready()
    serve(engine, listener, held_tokens(job.inputs.states, job.buffer_bytes))


def _rank(
    packed: Packed, node: Node, rank: int, folder: str, addresses: list[str], progress: ForwardedProgress
) -> None:
    job, ranks, progress.counts = TrainingJob.unpack(*packed), ALONE, rank == 0
    if (size := node.ranks * node.count) > 1:
        meeting = dist.TCPStore(*node.meeting, timeout=PATIENCE) if node.meeting else dist.FileStore(f"{folder}/ranks")
        ranks = join(meeting, rank, size, job.recipe.cluster.parallel)
    _train(job, ranks, node.ranks, Remote(addresses, rank) if addresses else None, progress)


def join(meeting: dist.Store, rank: int, size: int, parallel: str) -> Ranks:
    """gloo carries what is on the host, and NCCL what is on the one GPU that this process sees."""
    meeting.set_timeout(PATIENCE)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=meeting, rank=rank, world_size=size, timeout=PATIENCE)
    return Ranks(rank, size, parallel)


def _train(job: TrainingJob, ranks: Ranks, ranks_here: int, engines: Remote | None, progress: Progress) -> None:
    try:
        parts = read_parts(job.target)  # it runs the target's class, which a running vLLM would share
        with job.feed(progress, ranks_here, engines) as feed:
            train(job.store, job.inputs, parts, progress, feed, ranks)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        mend = "Set cluster.parallel: fsdp with more of cluster.gpus.draft, or make the draft smaller"
        mend += ", or give the engine other GPUs in states.gpus." if job.live else "."
        raise UserError(f"The draft and its optimizer do not fit the device: {first_line(error)} {mend}") from None
