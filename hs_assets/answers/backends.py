"""The table of back ends."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from hs_assets.answers.backend import Backend
from hs_assets.answers.server import Server
from hs_assets.answers.vllm_backend import VllmBackend
from hs_assets.recipe import Recipe
from hs_assets.states.vllm_runtime import running_vllm, vllm_usable
from hs_assets.target.pin import Target


@contextmanager
def open_backend(recipe: Recipe, target: Target, context: int) -> Iterator[Backend]:
    settings = recipe.answers
    if settings.url:
        with closing(Server(settings, recipe.target)) as server:
            server.connect()
            yield server
    elif settings.engine == "vllm" or (settings.engine == "auto" and vllm_usable()):
        arguments, key = recipe.engine_args("answers")
        with running_vllm(target, recipe.target.dtype, context, arguments, key) as llm:
            yield VllmBackend(llm, settings.concurrency)
    else:
        from hs_assets.answers.torch_backend import TorchBackend

        with closing(TorchBackend(target, recipe.target.dtype, settings.concurrency)) as backend:
            yield backend
