"""`hs-assets init`, which writes a first recipe with the most used keys as comments, and `hs-assets schema`."""

import os
import re
import shlex
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hs_assets.cli.text import printable
from hs_assets.utils.errors import UserError, has_secret
from hs_assets.utils.output import output_file

if TYPE_CHECKING:
    from hs_assets.conversations.conversation import Conversation

SCHEMA = "recipe.schema.json"
INSPECTED_ROWS = 200  # read to see who wrote the answers
SYNTHESIZED_PROMPTS = 20_000
MODEL_FIELDS = ("model", "model_name", "generator", "gen_ai.request.model")
TEMPLATE = """\
# yaml-language-server: $schema={schema}
# Paths are relative to this file. An editor that reads the line above completes and explains every key.
target:
  model: {model}
  # template_options: {{enable_thinking: false}}  # the chat template's variables, as you will serve it
  # trust_remote_code: true  # only for a model whose code you have read
datasets:
  main:
{dataset}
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
FROM_FILES = """\
    path: {data}
    # limit: 10000  # read only the first rows; if you raise it later, only the new rows are computed
    # columns: {{user: Question, assistant: Answer}}  # if the columns are not recognised"""
WITHOUT_DATA = f"""\
    synthesize: {SYNTHESIZED_PROMPTS}  # prompts that the target writes; raise it later to add more"""


def init(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="The target model: a hub id, a folder or a bucket's URL.")
    ],
    data: Annotated[
        str | None,
        typer.Argument(
            metavar="[DATA]", help="The conversations: a file, folder, glob or URL. Default: the target writes them."
        ),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The recipe file to write, or its folder. Default: recipes/MODEL.yaml."),
    ] = None,
) -> None:
    """Write a commented recipe, and a schema for editors beside it."""
    _check_arguments(model, data)
    file = _recipe_file(model, out)
    if os.path.lexists(file):
        raise UserError(f"{file} exists already. Edit it, or choose another --out.")
    model = _model_in_recipe(file, os.path.expanduser(model))
    regenerate = True
    note = "The target will write the answers. If it wrote those in the data, set answers.regenerate to false."
    if data is None:
        dataset = WITHOUT_DATA
        note = f"The target will write {SYNTHESIZED_PROMPTS:,} prompts, and their answers."
    else:
        if "://" not in data:
            data = os.path.expanduser(data)
            regenerate, finding = _inspect_data(data, model)
            note = finding or note
        dataset = FROM_FILES.format(data=_quoted(_relative_to(file, data)))
    _write_recipe(file, model, dataset, regenerate)

    path = shlex.quote(str(file))
    steps = [f"show {path} {'conversations' if regenerate else 'tokens'}" if data else f"plan {path}"]
    print(printable(f"Wrote {file}. {note}"))
    print("Next:")
    for step in (*steps, f"run {path} --trial", f"run {path}"):
        print(printable(f"  hs-assets {step}"))


def schema() -> None:
    """Print the JSON Schema of a recipe."""
    from hs_assets.recipe.schema import recipe_schema

    print(recipe_schema(), end="")


def _check_arguments(model: str, data: str | None) -> None:
    if not model.strip() or (data is not None and not data.strip()):
        raise UserError("MODEL and DATA cannot be empty. For example: hs-assets init Qwen/Qwen3-8B chats.jsonl")
    if has_secret(data or "") or has_secret(model):
        raise UserError("That URL holds a password or a signature. Give credentials in the environment instead.")
    if model.startswith(("hf://", "http://", "https://")):
        raise UserError("MODEL is a web address. Give a hub id such as Qwen/Qwen3-8B, a folder or a bucket's URL.")


def _recipe_file(model: str, out: str | None) -> Path:
    """Return the file to write. In a folder, it is named after the model."""
    from hs_assets.recipe import recipes_folder

    name = re.sub(r"[^\w.]+", "-", Path(os.path.abspath(model)).name.lower()).strip("-.") or "draft"
    return recipes_folder() / f"{name}.yaml" if out is None else output_file(out, f"{name}.yaml")


def _model_in_recipe(file: Path, model: str) -> str:
    """Return the value of `target.model`: a hub id, a URL, or a folder's path from the recipe."""
    if os.path.isdir(model):
        return _relative_to(file, model)
    if os.path.isfile(model):
        raise UserError(f"{model} is a file. Give a model's folder or a hub id first, and then the data.")
    if model.startswith((".", "/")):
        raise UserError(f"There is no folder {model}. Give a model's folder, or a hub id such as Qwen/Qwen3-8B.")
    return model


def _inspect_data(data: str, model: str) -> tuple[bool, str]:
    """Return whether the target should write the answers, and any note for the user. Raises if the data is missing."""
    from hs_assets.conversations.conversation import has_answer
    from hs_assets.conversations.readers.files import MissingDataset

    try:
        rows = _first_rows(data)
    except MissingDataset:
        raise UserError(f"There is no {data}. Give a file, a folder, a glob or hf://datasets/OWNER/NAME.") from None
    except UserError as error:
        return True, f"It needs an edit before it runs. {error}"
    if all(row.input_ids for row in rows):
        return False, "The first rows are tokenized, so their answers are kept."
    if not any(row.input_ids or any(map(has_answer, row.messages)) for row in rows):
        return True, "The first rows hold no answers, so the target will write them."
    name = os.path.basename(model.rstrip("/"))
    names = [name, name.lower(), f"*/{name}", f"*/{name.lower()}"]
    for field in MODEL_FIELDS:
        with suppress(UserError):  # no row names the target in this field
            if _first_rows(data, {field: names}, INSPECTED_ROWS) == _first_rows(data, None, INSPECTED_ROWS):
                return False, f"The first rows name {name} as their {field}, so their answers are kept."
    return True, ""


def _first_rows(data: str, where: dict[str, Any] | None = None, limit: int | None = None) -> "list[Conversation]":
    from hs_assets.conversations.conversation import DropStats
    from hs_assets.conversations.source import Source
    from hs_assets.recipe.data import DatasetSettings

    source = Source("main", DatasetSettings(path=data, where=where, limit=limit), os.path.abspath(data))
    with closing(source.conversations(DropStats())) as rows:
        return list(islice(rows, INSPECTED_ROWS))


def _write_recipe(file: Path, model: str, dataset: str, regenerate: bool) -> None:
    from hs_assets.recipe.methods import DEFAULT_METHOD, METHODS
    from hs_assets.recipe.schema import recipe_schema

    text = TEMPLATE.format(
        schema=SCHEMA,
        model=_quoted(model),
        dataset=dataset,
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
