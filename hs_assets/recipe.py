"""The recipe: the one configuration. docs/recipes.md describes every key."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    StrictInt,
    ValidationError,
    field_validator,
)

from hs_assets.errors import UserError, has_secret, suggestion

MAX_RECIPE_BYTES = 1 << 20
GPU_STAGES = ("answers", "states", "draft", "evaluation")

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Text = Annotated[str, Field(min_length=1)]
Engine = Annotated[Literal["auto", "torch", "vllm"], AnyCase]
Concurrency = Annotated[int, Field(ge=1, le=4096)]
DraftLength = Annotated[int, Field(ge=1, le=16)]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, int) else value)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True, allow_inf_nan=False
    )


class TargetSettings(Section):
    model: Text
    revision: Text | None = None
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], AnyCase] = "auto"
    trust_remote_code: bool = False
    chat_template: Text | None = None
    template_options: dict[str, JsonValue] = {}


class Columns(Section):
    messages: Text | None = None
    system: Text | None = None
    user: Text | None = None
    assistant: Text | None = None
    id: Text | None = None


class DatasetSettings(Section):
    path: Text
    chunk_rows: PositiveInt = 2048
    limit: PositiveInt | None = None
    columns: Columns = Columns()
    config: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    weight: PositiveFloat = 1.0
    max_lost: float = Field(default=0.25, ge=0, le=1)
    skip_chunks: Annotated[tuple[Annotated[int, Field(ge=0)], ...], OneOrMore] = ()

    @field_validator("path")
    @classmethod
    def _without_secret(cls, path: str) -> str:
        if has_secret(path):  # it is shown in messages and metadata, and stored with dropped rows
            raise ValueError("write it without a password or a signature, and give credentials in the environment")
        return path


class AnswerSettings(Section):
    regenerate: bool = False
    temperature: float = Field(default=0.7, ge=0, le=2)
    top_p: float = Field(default=0.95, gt=0, le=1)
    seed: int = Field(default=0, ge=0)
    max_tokens: PositiveInt | None = None
    model: Text | None = None
    engine: Engine = "auto"
    engine_args: dict[str, JsonValue] | None = None
    url: Text | None = None
    api: Annotated[Literal["auto", "completions", "chat"], AnyCase] = "auto"
    concurrency: Concurrency | None = None
    wait_seconds: float = Field(default=1800, ge=0, le=10**6)

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("write a URL such as http://127.0.0.1:8000/v1")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("write it with no password or query, and put its key in HS_ASSETS_API_KEY")
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


class TokenSettings(Section):
    max_length: int = Field(default=4096, ge=8)


class StateSettings(Section):
    engine: Engine = "auto"
    engine_args: dict[str, JsonValue] = {}
    layers: Literal["eagle", "dflash"] | list[StrictInt] = "eagle"
    codec: Annotated[Literal["bf16", "int8", "int4"], AnyCase] = "int8"

    @property
    def model_changes(self) -> dict[str, JsonValue]:
        """The engine's arguments that make it compute another model than the target's files hold."""
        names = (
            "quantization",
            "quantization_config",
            "hf_overrides",
            "hf_config_path",
            "kv_cache_dtype",
            "load_format",
        )
        return (
            {} if self.engine == "torch" else {key: self.engine_args[key] for key in names if key in self.engine_args}
        )

    @field_validator("layers", mode="before")
    @classmethod
    def _preset_or_ids(cls, value: Any) -> Any:
        """Also takes ModelOpt's spelling of a list, `2,5,8`."""
        if isinstance(value, str) and value.strip().lower() in ("eagle", "dflash"):
            return value.strip().lower()
        try:
            items = value if isinstance(value, list) else str(value).split(",")
            return sorted(int(str(item)) for item in items if str(item).strip())
        except ValueError:
            raise ValueError("write eagle, dflash or a list of layer ids, such as [2, 5, 8]") from None


class DraftSettings(Section):
    type: Annotated[Literal["eagle3"], AnyCase] = "eagle3"
    epochs: PositiveInt = 3
    steps: DraftLength = 3
    vocab_size: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    float8: bool = False
    checkpoint_seconds: float | None = Field(default=None, ge=0)


class EvaluationSettings(Section):
    validation_share: float = Field(default=0.05, gt=0, lt=1)
    prompts: DatasetSettings | None = None
    serve: bool | None = None
    samples: int | None = Field(default=None, ge=1, le=100_000)
    max_tokens: int | None = Field(default=None, ge=2)
    concurrency: Annotated[list[Concurrency], OneOrMore] | None = None
    draft_lengths: Annotated[list[DraftLength], Field(min_length=1), OneOrMore] | None = None
    engine_args: dict[str, JsonValue] | None = None

    @field_validator("prompts", mode="before")
    @classmethod
    def _path_or_dataset(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


def _by_stage(stages: tuple[str, ...], nested: bool = False) -> BeforeValidator:
    """One value stands for the stages that use a GPU. `nested` says that a value is itself a mapping."""

    def expand(value: Any) -> Any:
        if not isinstance(value, dict) or (nested and not any(isinstance(own, dict) for own in value.values())):
            return dict.fromkeys(GPU_STAGES, value)
        for key in value:
            if key not in stages:
                raise ValueError(f"write stages as its keys, not '{key}'. {suggestion(str(key), stages)[:-1]}")
        return value

    return BeforeValidator(expand)


def _size(value: Any) -> str:
    if not re.fullmatch(r"[1-9][0-9]*(\.[0-9]+)?[MGT]i?", str(value)):
        raise ValueError("write a size as Kubernetes does, such as 64Gi")
    return value


def _toleration(value: dict[str, str | int]) -> dict[str, str | int]:
    if not set(value) <= {"key", "operator", "value", "effect", "tolerationSeconds"}:
        raise ValueError("write only key, operator, value, effect and tolerationSeconds")
    return {key: own if key == "tolerationSeconds" else str(own) for key, own in value.items()}


ByStage = _by_stage(("source", "conversations", "tokens", *GPU_STAGES))
Size = Annotated[str, BeforeValidator(_size)]
Toleration = Annotated[dict[str, str | int], AfterValidator(_toleration)]


class ClusterSettings(Section):
    gpus: Annotated[dict[str, Annotated[int, Field(ge=0, le=1024)]], _by_stage(GPU_STAGES)] = {}
    gpu_resource: str = Field(default="nvidia.com/gpu", pattern=r"^[a-z0-9.-]+/[A-Za-z0-9_.-]+$")
    chunks_per_op: int = Field(default=1, ge=1, le=10_000)
    pending_seconds: PositiveInt = 3600
    cpus: Annotated[dict[str, PositiveFloat], ByStage] = {}
    memory: Annotated[dict[str, Size], ByStage] = {}
    shared_memory: Annotated[dict[str, Size], ByStage] = {}
    max_hours: Annotated[dict[str, Annotated[float, Field(gt=0, le=10**5)]], ByStage] = {}
    node_selector: Annotated[
        dict[str, dict[str, str]], _by_stage(("source", "conversations", "tokens", *GPU_STAGES), nested=True)
    ] = {}
    tolerations: Annotated[dict[str, list[Toleration]], ByStage] = {}


class AutomationSettings(Section):
    enabled: bool = True
    new_files: Annotated[Literal["now", "nightly"], AnyCase] = "now"
    cron: Text | None = "0 2 * * *"
    timezone: Text = "UTC"
    settle_seconds: float = Field(default=60, ge=0)
    max_attempts: PositiveInt = 3
    retry_seconds: float = Field(default=60, ge=0)

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, zone: str) -> str:
        try:
            ZoneInfo(zone)
        except (KeyError, ValueError, OSError):
            raise ValueError("write a zone's name, such as Europe/Berlin") from None
        return zone


class Settings(Section):
    """What a recipe file holds."""

    target: TargetSettings
    datasets: dict[str, DatasetSettings] = Field(min_length=1)
    answers: AnswerSettings = AnswerSettings()
    tokens: TokenSettings = TokenSettings()
    states: StateSettings = StateSettings()
    draft: DraftSettings = DraftSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    cluster: ClusterSettings = ClusterSettings()
    automation: AutomationSettings = AutomationSettings()


class Recipe(Settings):
    file: Path

    @property
    def name(self) -> str:
        return self.file.stem

    def engine_args(self, section: str) -> tuple[dict[str, JsonValue], str]:
        """A section's arguments for vLLM, which are those of `states` unless it has its own, and their key."""
        section = "states" if getattr(self, section).engine_args is None else section
        return getattr(self, section).engine_args, f"{section}.engine_args"

    def gpus(self, stage: str) -> int:
        """For one op. A stage that loads the target takes what vLLM is told to use, or else what `states` takes."""
        if stage not in GPU_STAGES or (stage == "answers" and self.answers.url):
            return 0
        if stage in self.cluster.gpus or stage == "draft":
            return self.cluster.gpus.get(stage, 1)
        arguments, _ = self.engine_args(stage)
        sizes = [size for kind in ("tensor", "pipeline") if type(size := arguments.get(f"{kind}_parallel_size")) is int]
        return math.prod(sizes) if sizes else self.cluster.gpus.get("states", 1)

    def locate(self, path: str) -> str:
        """A path as the recipe wrote it, made absolute. URLs stay as they are."""
        return path if "://" in path else os.path.abspath(self.file.parent / os.path.expanduser(path))


def load_recipe(file: str | Path) -> Recipe:
    """Read and check a recipe. Looks at nothing but the file itself."""
    try:
        with open(file, "rb") as stream:
            text = stream.read(MAX_RECIPE_BYTES + 1)
        if len(text) > MAX_RECIPE_BYTES:
            raise UserError(f"{file} is over 1 MiB, too large for a recipe. Is it a data file?")
        document = yaml.load(text, _Loader)
    except OSError as error:
        raise UserError(f"Cannot read the recipe {file}: {error.strerror}. Give the path of a YAML file.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{file}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{file} is nested too deeply to be a recipe.") from None
    if not isinstance(document, dict):
        raise UserError(f"{file} is not a recipe: it needs the keys 'target' and 'datasets'.")
    try:
        settings = Settings.model_validate({key: value for key, value in document.items() if value is not None})
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the better message.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UserError(f"{file}: {_explain(dict(problem))}") from None
    return Recipe(file=Path(os.path.abspath(file)), **dict(settings))


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which would silently replace the first, and alias bombs."""

    def construct_document(self, node: yaml.Node) -> Any:
        pending, visited = [node], 0
        while pending:
            current, visited = pending.pop(), visited + 1
            if visited > 100_000:
                raise yaml.MarkedYAMLError(problem="its aliases expand to over 100,000 values")
            if isinstance(current, yaml.SequenceNode):
                pending += current.value
            elif isinstance(current, yaml.MappingNode):
                seen = set()
                for key, value in current.value:
                    if str(key.value) in seen:
                        raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is given twice", key.start_mark)
                    seen.add(str(key.value))
                    pending.append(value)
        return super().construct_document(node)


# Dates stay text: a revision or a template option may look like one.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _explain(problem: dict[str, Any]) -> str:
    *parents, key = map(str, problem["loc"])
    place = ".".join([*parents, key])
    match problem["type"]:
        case "extra_forbidden":
            return f"unknown key '{place}'. {suggestion(key, _keys_under(parents))}"
        case "missing":
            return f"the key '{place}' is missing. Add it."
        case "model_type":
            return f"'{place}' must hold keys, such as {{{_keys_under([*parents, key])[0]}: ...}}."
        case _:
            value = (
                "that" if key == "url" or has_secret(str(problem["input"])) else f"{problem['input']!r:.60}"
            )  # a URL may hold a password
            return f"'{place}' cannot be {value}. {problem['msg'].replace('Value error, w', 'W')}."


def _keys_under(path: list[str]) -> list[str]:
    section: Any = Settings
    for key in path:
        section = get_args(section)[1] if get_origin(section) is dict else section.model_fields[key].annotation
        if type(None) in get_args(section):
            section = get_args(section)[0]
    return list(section.model_fields)
