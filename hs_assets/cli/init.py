"""A first recipe, with the keys that are changed most often as comments."""

import os
import re
import shlex
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from hs_assets.cli.text import printable
from hs_assets.utils.errors import UserError, has_secret

SCHEMA = "recipe.schema.json"
ROWS = 50  # that are read to see whether the data has answers
TEMPLATE = """\
# yaml-language-server: $schema={schema}
# Paths are relative to this file. An editor that reads the line above completes and explains every key.
target:
  model: {model}
  # template_options: {{enable_thinking: false}}  # the chat template's variables, as you will serve it
  # trust_remote_code: true  # only for a model whose code you have read
datasets:
  main:
    path: {data}
    # limit: 10000  # read only the first rows; raising it later recomputes nothing
    # columns: {{user: Question, assistant: Answer}}  # where they are not recognised
answers:
  regenerate: {regenerate}  # true lets the target write the answers, which gives a better draft and takes longer
tokens:
  # max_length: 4096  # longer samples are truncated
states:
  # engine: vllm  # or torch. The default is vLLM where it is installed
  # engine_args: {{tensor_parallel_size: 2}}  # for a target that needs several GPUs
draft:
  type: eagle3  # or dflash, dspark or mtp
  epochs: 3
evaluation:
  # prompts: eval.jsonl  # the default is a held-out part of the data
"""


def init(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The target: a hub id or a folder.")],
    data: Annotated[str, typer.Argument(metavar="DATA", help="Conversations: a file, folder, glob or URL.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: recipes/MODEL.yaml.")] = None,
) -> None:
    """Write a commented recipe, and beside it a schema for editors."""
    from hs_assets.recipe import recipes_folder
    from hs_assets.recipe.data import MODEL_IS_A_URL
    from hs_assets.recipe.schema import recipe_schema

    if not (model.strip() and data.strip()):
        raise UserError("MODEL and DATA cannot be empty. For example: hs-assets init Qwen/Qwen3-8B chats.jsonl")
    if has_secret(data) or has_secret(model):
        raise UserError("That URL holds a password or a signature. Give credentials in the environment instead.")
    if "://" in model:
        raise UserError(f"MODEL {MODEL_IS_A_URL}")
    name = re.sub(r"[^\w.]+", "-", Path(os.path.abspath(model)).name.lower()).strip("-.") or "draft"
    file = out or recipes_folder() / f"{name}.yaml"
    if os.path.lexists(file):
        raise UserError(f"{file} exists already. Edit it, or choose another --out.")
    is_folder = os.path.isdir(model := os.path.expanduser(model))
    if os.path.isfile(model):
        raise UserError(f"{model} is a file. Give a model's folder or a hub id first, and then the data.")
    if not is_folder and model.startswith((".", "/")):
        raise UserError(f"There is no folder {model}. Give a model's folder, or a hub id such as Qwen/Qwen3-8B.")
    regenerate, note = (False, "") if "://" in data else _look_at(data := os.path.expanduser(data))
    text = TEMPLATE.format(
        schema=SCHEMA,
        model=_quoted(_from(file, model) if is_folder else model),
        data=_quoted(_from(file, data)),
        regenerate=str(regenerate).lower(),
    )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_name(SCHEMA).write_text(recipe_schema())
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Choose another --out.") from None
    path = shlex.quote(str(file))
    steps = [f"show {path} {'conversations' if regenerate else 'tokens'}", f"run {path} --trial", f"run {path}"]
    print(printable(f"Wrote {file}. {note}".strip() + "\nNext:" + "".join(f"\n  hs-assets {step}" for step in steps)))


def schema() -> None:
    """Print the JSON Schema of a recipe."""
    from hs_assets.recipe.schema import recipe_schema

    print(recipe_schema(), end="")


def _look_at(data: str) -> tuple[bool, str]:
    """Whether the target has to write the answers, and what to tell the user. Data that is not there is refused."""
    from hs_assets.conversations.conversation import DropStats
    from hs_assets.conversations.formats.detect import has_answer
    from hs_assets.conversations.source import Source
    from hs_assets.recipe.data import DatasetSettings

    source = Source("main", DatasetSettings(path=data), os.path.abspath(data))
    try:
        with closing(source.conversations(DropStats())) as rows:
            first = list(islice(rows, ROWS))
    except UserError as error:
        if not os.path.exists(data) and "does not exist" in str(error):
            raise UserError(f"There is no {data}. Give a file, a folder, a glob or hf://datasets/OWNER/NAME.") from None
        return False, f"It needs an edit before it runs. {error}"
    if any(row.input_ids or any(map(has_answer, row.messages)) for row in first):
        return False, ""
    return True, "The first rows hold no answers, so the target will write them."


def _from(file: Path, path: str) -> str:
    return path if "://" in path or os.path.isabs(path) else os.path.relpath(path, file.parent)


def _quoted(text: str) -> str:
    import yaml

    return yaml.safe_dump(text, default_style='"', width=1 << 20, allow_unicode=True).strip()
