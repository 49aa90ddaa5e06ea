"""The table of back ends."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from hs_assets.engines.generation import Backend
from hs_assets.engines.openai import Server
from hs_assets.engines.vllm.generate import DEFAULT_CONCURRENCY, VllmBackend
from hs_assets.engines.vllm.memory import Workload
from hs_assets.engines.vllm.runtime import running_vllm
from hs_assets.engines.vllm.support import ask_vllm
from hs_assets.recipe import Recipe
from hs_assets.target.pin import Target
from hs_assets.utils.progress import Progress


@contextmanager
def open_backend(recipe: Recipe, target: Target, context: int, progress: Progress | None = None) -> Iterator[Backend]:
    """Yield the back end that the recipe asks for, and say which it is."""
    settings, dtype = recipe.answers, recipe.target.dtype
    progress = progress or Progress()
    if settings.url:
        with closing(Server(settings, recipe.target)) as server:
            server.connect()
            yield server
        return
    arguments, key = recipe.engine_args("answers")
    free_to_choose = settings.engine == "auto" and not recipe.answer_model_changes  # transformers would ignore those
    reason = ask_vllm(target, dtype, arguments, key).cannot_run if free_to_choose else None
    if settings.engine == "torch" or reason:
        from hs_assets.engines.torch.generate import TorchBackend

        because = f", because {reason}" if reason else ""
        progress.say(f"Loading the target in the torch engine to write answers{because}")
        with closing(TorchBackend(target, dtype, settings.concurrency)) as backend:
            progress.loaded()
            yield backend
    else:
        progress.say("Loading the target in the vllm engine to write answers")
        workload = Workload(tokens=(settings.concurrency or DEFAULT_CONCURRENCY) * context)
        with running_vllm(target, dtype, context, arguments, key, workload) as llm:
            progress.loaded()
            yield VllmBackend(llm, settings.concurrency)
