"""`hs-assets init`, which writes a first recipe with the most used keys as comments, and `hs-assets schema`."""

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
INSPECTED_ROWS = 50  # read to see whether the data has answers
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
    # limit: 10000  # read only the first rows; if you raise it later, only the new rows are computed
    # columns: {{user: Question, assistant: Answer}}  # if the columns are not recognised
answers:
  regenerate: {regenerate}  # true lets the target write the answers, which gives a better draft and takes longer
tokens:
  # max_length: 4096  # longer samples are truncated
states:
  # engine: vllm  # or torch. The default is vLLM where it is installed
  # engine_args: {{tensor_parallel_size: 2}}  # for a target that needs several GPUs
draft:
  type: {method}  # or {other_methods}
  epochs: 3
evaluation:
  # prompts: eval.jsonl  # the default is a held-out part of the data
"""


def init(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The target model: a hub id or a folder.")],
    data: Annotated[str, typer.Argument(metavar="DATA", help="The conversations: a file, folder, glob or URL.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The recipe file to write. Default: recipes/MODEL.yaml.")
    ] = None,
) -> None:
    """Write a commented recipe, and a schema for editors beside it."""
    _check_arguments(model, data)
    file = out or _default_file(model)
    if os.path.lexists(file):
        raise UserError(f"{file} exists already. Edit it, or choose another --out.")
    model = _model_in_recipe(file, os.path.expanduser(model))
    regenerate = False
    note = ""
    if "://" not in data:
        data = os.path.expanduser(data)
        regenerate, note = _inspect_data(data)
    _write_recipe(file, model, _relative_to(file, data), regenerate)

    path = shlex.quote(str(file))
    print(printable(f"Wrote {file}. {note}".strip()))
    print("Next:")
    for step in (f"show {path} {'conversations' if regenerate else 'tokens'}", f"run {path} --trial", f"run {path}"):
        print(printable(f"  hs-assets {step}"))


def schema() -> None:
    """Print the JSON Schema of a recipe."""
    from hs_assets.recipe.schema import recipe_schema

    print(recipe_schema(), end="")


def _check_arguments(model: str, data: str) -> None:
    from hs_assets.recipe.data import MODEL_IS_A_URL

    if not (model.strip() and data.strip()):
        raise UserError("MODEL and DATA cannot be empty. For example: hs-assets init Qwen/Qwen3-8B chats.jsonl")
    if has_secret(data) or has_secret(model):
        raise UserError("That URL holds a password or a signature. Give credentials in the environment instead.")
    if "://" in model:
        raise UserError(f"MODEL {MODEL_IS_A_URL}")


def _default_file(model: str) -> Path:
    from hs_assets.recipe import recipes_folder

    name = re.sub(r"[^\w.]+", "-", Path(os.path.abspath(model)).name.lower()).strip("-.") or "draft"
    return recipes_folder() / f"{name}.yaml"


def _model_in_recipe(file: Path, model: str) -> str:
    """Return the value of `target.model`: a hub id, or a folder's path from the recipe."""
    if os.path.isdir(model):
        return _relative_to(file, model)
    if os.path.isfile(model):
        raise UserError(f"{model} is a file. Give a model's folder or a hub id first, and then the data.")
    if model.startswith((".", "/")):
        raise UserError(f"There is no folder {model}. Give a model's folder, or a hub id such as Qwen/Qwen3-8B.")
    return model


def _inspect_data(data: str) -> tuple[bool, str]:
    """Return whether the target has to write the answers, and a note for the user. Raises if the data is missing."""
    from hs_assets.conversations.conversation import DropStats, has_answer
    from hs_assets.conversations.readers.files import MissingDataset
    from hs_assets.conversations.source import Source
    from hs_assets.recipe.data import DatasetSettings

    source = Source("main", DatasetSettings(path=data), os.path.abspath(data))
    try:
        with closing(source.conversations(DropStats())) as rows:
            first = list(islice(rows, INSPECTED_ROWS))
    except MissingDataset:
        raise UserError(f"There is no {data}. Give a file, a folder, a glob or hf://datasets/OWNER/NAME.") from None
    except UserError as error:
        return False, f"It needs an edit before it runs. {error}"
    if any(row.input_ids or any(map(has_answer, row.messages)) for row in first):
        return False, ""
    return True, "The first rows hold no answers, so the target will write them."


def _write_recipe(file: Path, model: str, data: str, regenerate: bool) -> None:
    from hs_assets.recipe.methods import DEFAULT_METHOD, METHODS
    from hs_assets.recipe.schema import recipe_schema

    text = TEMPLATE.format(
        schema=SCHEMA,
        model=_quoted(model),
        data=_quoted(data),
        regenerate=str(regenerate).lower(),
        method=DEFAULT_METHOD,
        other_methods=", ".join(method for method in METHODS if method != DEFAULT_METHOD),
    )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_name(SCHEMA).write_text(recipe_schema())
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Choose another --out.") from None


def _relative_to(file: Path, path: str) -> str:
    """Return a path as the recipe must spell it. URLs and absolute paths stay as they are."""
    return path if "://" in path or os.path.isabs(path) else os.path.relpath(path, file.parent)


def _quoted(text: str) -> str:
    import yaml

    return yaml.safe_dump(text, default_style='"', width=1 << 20, allow_unicode=True).strip()
