"""What an evaluation found, and where that is kept. Importing this loads no torch."""

import json
import shlex
from typing import Any

from pydantic import BaseModel, Field

from hs_assets.errors import CheckFailed
from hs_assets.recipe import Recipe
from hs_assets.recipe.secrets import hide, public
from hs_assets.store.artifacts import Manifest, Writer
from hs_assets.store.store import Record, Store
from hs_assets.target.pin import Target
from hs_assets.training.versions import Inputs


class Speed(BaseModel):
    concurrency: int
    draft_length: int  # 0 is the target alone
    tokens_per_second: float


class Report(Record):
    method: str = ""
    tokens: int = 0
    predicted: dict[str, Any] | None = None
    served: dict[str, Any] | None = None
    speeds: list[Speed] = Field(default_factory=list)
    same_text: float | None = None  # the share of greedy answers that the draft left as they were
    problems: list[str] = Field(default_factory=list)
    vllm: str | None = None
    hf_overrides: dict[str, Any] | None = None  # what the draft needs in the target's config

    def describe(self, recipe: Recipe, target: Target | None, folder: str) -> dict[str, Any]:
        """With each speed's gain, and the command that serves the draft at its best length."""
        alone = {speed.concurrency: speed.tokens_per_second for speed in self.speeds if not speed.draft_length}
        speeds = [dict(s) | {"speedup": s.tokens_per_second / alone[s.concurrency]} for s in self.speeds]
        command = None
        if target and self.predicted and not self.problems:
            length = best["draft_length"] if (best := fastest(speeds)) else len(self.predicted["per_position"])
            command = serve_command(recipe, target, self.method, folder, length, self.hf_overrides)
        return self.model_dump(exclude={"format"}) | {"speeds": speeds, "command": command}


def fastest(speeds: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Of the speeds that `Report.describe` gives, the one with a draft that gains most."""
    return max((own for own in speeds if own["draft_length"]), key=lambda own: own["speedup"], default=None)


def last_report(store: Store, inputs: Inputs) -> Report | None:
    """Of the draft's last served evaluation, passed or failed."""
    return store.read(_last_path(inputs), Report)


def conclude(report: Report, inputs: Inputs, writer: Writer) -> Manifest:
    """A failure is remembered but not committed, so the stage stays missing and the next run tries again."""
    report.problems = list(map(hide, report.problems))
    writer.artifact.store.replace(_last_path(inputs), report)
    if report.problems:
        raise CheckFailed(f"The draft failed its evaluation and is not released. {' '.join(report.problems)}")
    return commit_report(report, writer)


def commit_report(report: Report, writer: Writer, **facts: Any) -> Manifest:
    writer.write("evaluation.json", report.model_dump_json(indent=2).encode())
    return writer.commit(**report.model_dump(), **facts)


def _last_path(inputs: Inputs) -> str:
    return f"evaluations/{inputs.fingerprint}-last.json"


def serving_arguments(recipe: Recipe, overrides: dict[str, Any] | None) -> tuple[dict[str, Any], str]:
    """The recipe's arguments for vLLM, with the keys that a draft needs in the target's config. And their key."""
    arguments, key = recipe.engine_args("evaluation")
    return _merged(arguments, {"hf_overrides": overrides} if overrides else {}), key


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}


def serve_command(
    recipe: Recipe, target: Target, method: str, folder: str, length: int, overrides: dict[str, Any] | None
) -> str:
    """Without the recipe's credentials, which a server takes from its environment."""
    own = recipe.target
    options = {
        "host": "127.0.0.1",
        "revision": target.pin.commit,
        "dtype": None if own.dtype == "auto" else own.dtype,
        "trust_remote_code": own.trust_remote_code or None,
        "chat_template": own.chat_template and recipe.locate(own.chat_template),
        "default_chat_template_kwargs": own.template_options or None,
        **public(serving_arguments(recipe, overrides)[0]),
        "speculative_config": {"method": method, "model": folder, "num_speculative_tokens": length},
    }
    words = ["vllm", "serve", target.model]
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            words += [f"--{flag}", *(one if isinstance(one, str) else json.dumps(one) for one in values)]
    return shlex.join(words)
