"""Lets a running `vllm serve` follow the folder that `hs-assets release --out` keeps, with no restart.

    vllm serve ... --middleware hs_assets.engines.vllm.live_swap.FollowReleases \\
                   --worker-extension-cls hs_assets.engines.vllm.live_swap.DraftLoader

vLLM's own weight updates come from a trainer's GPU, through endpoints that only its development mode opens. These two
classes read the folder from inside the server instead, and open no endpoint. The module needs only what vLLM installs.
"""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CURRENT_LINK = ".current"  # in the folder, to the copy that is in force
RELEASE_FILE = "release.json"
WEIGHTS_FILE = "model.safetensors"
VERSION_HEADER = "x-draft-version"  # on the replies of /metrics
POLL_SECONDS = 1
# The first vLLM that can reload each method's drafts. In 0.33, a block draft's fused buffers crash the next step.
SWAPPABLE_FROM = {"eagle3": (0, 33), "dflash": (0, 36), "dspark": (0, 36)}

log = logging.getLogger("vllm.hs_assets")  # under vLLM's logger, so that it shows in the server's log

Send = Callable[[dict[str, Any]], Awaitable[None]]


class FollowReleases:
    """ASGI middleware that has the workers load each newly delivered draft, and says which version they serve."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._task: asyncio.Task[None] | None = None
        self._version: str | None = None

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Send) -> None:
        async def send_with_version(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start" and self._version:
                message["headers"] = [*message["headers"], (VERSION_HEADER.encode(), self._version.encode())]
            await send(message)

        if self._task is None:  # the first call is the server's start-up
            self._task = asyncio.create_task(self._follow(scope["app"].state))
        await self._app(scope, receive, send_with_version if scope.get("path") == "/metrics" else send)

    async def _follow(self, state: Any) -> None:
        speculative_config = state.vllm_config.speculative_config
        link = Path(speculative_config.model if speculative_config else "", CURRENT_LINK)
        if not link.is_symlink():
            log.error("The draft will not be swapped: its folder is not one that `hs-assets release --out` keeps.")
            return
        served = _fixed_parts(link)
        handled = None
        if _is_older_than_this_process(link):  # or else the workers may have loaded the copy before it
            handled = link.readlink()
            self._version = _release_in(link)["version"]
        while True:
            try:
                if link.readlink() != handled:
                    handled = link.readlink()
                    await self._swap(state.engine_client, link.parent / handled, served)
            except FileNotFoundError:  # the folder is being made again
                handled = None
            except Exception:
                log.exception("The draft could not be swapped. Restart the server to serve the released one.")
            await asyncio.sleep(POLL_SECONDS)

    async def _swap(self, engine: Any, copy: Path, served: dict[str, Any]) -> None:
        """Load a copy's weights between two steps. Running requests wait, and then continue."""
        version = _release_in(copy)["version"]
        if obstacle := _obstacle(copy, served):
            log.warning("Draft %s is not swapped in: %s. Restart the server to serve it.", version, obstacle)
            return
        # The cache holds the old draft's keys and values, with which the new one would be accepted less.
        await engine.pause_generation(mode="keep", clear_cache=True)
        try:
            errors = await engine.collective_rpc("load_draft_weights", args=(str(copy / WEIGHTS_FILE),))
        finally:
            await engine.resume_generation()
        if any(errors):
            raise RuntimeError(next(filter(None, errors)))
        self._version = version
        log.info("Now serving draft %s.", version)


class DraftLoader:
    """A worker extension: vLLM adds this method to its workers."""

    def load_draft_weights(self: Any, file: str) -> str | None:
        """Replace the draft's weights in place, so that compiled graphs stay valid. Returns an error, or None."""
        from safetensors.torch import load_file
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload.inplace import reload_weights

        draft = self.get_draft_model()
        if draft is None:  # a pipeline stage before the last
            return None
        try:
            tensors = load_file(file)
            with _without_shared_modules(draft, self.get_model()) as shared, set_current_vllm_config(self.vllm_config):
                weights = [(name, tensor) for name, tensor in tensors.items() if shared.isdisjoint(name.split("."))]
                reload_weights(self.vllm_config, draft, iter(weights), None, True)
        except Exception as error:  # raised in a worker, it could stop the server
            log.exception("Cannot load %s.", file)
            return repr(error)
        return None


@contextmanager
def _without_shared_modules(draft: Any, target: Any) -> Iterator[set[str]]:
    """Detach the modules that the draft shares with the target, such as its embeddings, and yield their names.

    A draft's file may hold its own copy of them. Loading that would change the target's answers.
    """
    of_target = {id(weight) for weight in target.parameters()}
    shared = [
        (parent, name, child)
        for parent in draft.modules()
        for name, child in parent.named_children()
        if any(id(weight) in of_target for weight in child.parameters(recurse=False))
    ]
    for parent, name, _ in shared:
        setattr(parent, name, None)
    try:
        yield {name for _, name, _ in shared}
    finally:
        for parent, name, child in shared:
            setattr(parent, name, child)


def _obstacle(copy: Path, served: dict[str, Any]) -> str | None:
    """Return why a copy's weights cannot replace the served ones, or None if they can."""
    import vllm

    method = _release_in(copy)["method"]
    if method not in SWAPPABLE_FROM or vllm.__version_tuple__[:2] < SWAPPABLE_FROM[method]:
        return f"{method} drafts cannot be swapped in vLLM {vllm.__version__}"
    for name, part in _fixed_parts(copy).items():
        if part != served.get(name):
            return f"its {name} differs from the served one"
    return None


def _fixed_parts(copy: Path) -> dict[str, Any]:
    """Return, by name, the parts of a draft that vLLM reads only as it starts."""
    from safetensors import safe_open

    parts = {"config": json.loads((copy / "config.json").read_bytes())}
    if _release_in(copy)["method"] == "dspark":  # for probabilistic drafts, its speculator keeps a copy of the map
        with safe_open(copy / WEIGHTS_FILE, "numpy") as tensors:
            names = tensors.keys()
            parts["vocabulary"] = tensors.get_tensor("d2t").tolist() if "d2t" in names else None
    return parts


def _release_in(copy: Path) -> dict[str, Any]:
    return json.loads((copy / RELEASE_FILE).read_bytes())


def _is_older_than_this_process(link: Path) -> bool:
    import psutil  # type: ignore[import-untyped]

    return link.lstat().st_mtime < psutil.Process().create_time()
