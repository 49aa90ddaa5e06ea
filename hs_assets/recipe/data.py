"""The sections that decide a recipe's tokens: `target`, `datasets`, `answers` and `tokens`."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, field_validator, model_validator

from hs_assets.recipe.section import AnyCase, Concurrency, EngineName, OneOrMore, Section, Text
from hs_assets.utils.errors import has_secret

SYNTHESIZED = "<synthesized>"  # the path of a dataset with `synthesize`
SECONDS_IN = {"h": 3600, "d": 86_400, "w": 604_800}  # the units of a window's age


class TargetSettings(Section):
    model: Text
    """The model that the draft is trained for: a hub id, a local folder or a bucket's URL. It may be a
    [PEFT adapter](fine-tuning.md#adapters)."""
    base: Text | None = None
    """The model that an adapter is applied to: a hub id, which may end in `@revision`, a folder or a URL. Default: the
    one that the adapter's config names."""
    revision: Text | None = None
    """The branch, tag or commit of a hub model. Default: the newest commit at the first run."""
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], AnyCase] = "auto"
    """The precision in which the target runs: `bfloat16`, `float16` or `float32`. `auto` chooses one for the model and
    the device."""
    trust_remote_code: bool = False
    """`true` allows the Python code in the model's repository to run."""
    chat_template: Text | None = None
    """A Jinja file that replaces the target's chat template. Default: the target's template."""
    template_options: dict[str, JsonValue] = {}
    """Variables that are passed to the chat template, such as `enable_thinking`."""


class Columns(Section):
    messages: Text | None = None
    """The column that holds a list of turns. Default: detected."""
    system: Text | None = None
    """The column that holds the system prompt. Default: detected."""
    user: Text | None = None
    """The column that holds the user's prompt. Default: detected."""
    assistant: Text | None = None
    """The column that holds the answer. Default: detected."""
    id: Text | None = None
    """The column that holds the row's id. Default: detected."""


class DatasetSettings(Section):
    path: Text = SYNTHESIZED
    """Where the rows are: a file, a folder, a glob, `hf://datasets/...` or another fsspec URL. A folder may also be a
    ModelOpt dump. Default: required, unless `synthesize` is set."""
    synthesize: PositiveInt | None = None
    """The number of prompts that [the target writes itself](more-data.md#prompts-that-the-target-writes), in place of
    `path`. It needs `answers.regenerate`. Default: none."""
    chunk_rows: PositiveInt = 8192
    """The most rows in a chunk, which also ends at 32 MB of text. Each chunk is one Dagster partition."""
    limit: PositiveInt | None = None
    """The number of rows to read from the start of the dataset. Dropped rows count towards it. Default: all rows."""
    columns: Columns = Columns()
    config: Text | None = None
    """The configuration to read, for a dataset that has several. Default: the dataset's default."""
    split: Text | None = None
    """The [split to read](data.md#configs-and-splits), for a dataset that has several. Default: `train`, or the only
    split."""
    revision: Text | None = None
    """The branch, tag or commit of a hub dataset. Default: the newest commit."""
    where: dict[str, JsonValue] | None = None
    """[Keeps the rows](logs.md#keep-some-rows) whose fields have these values, as in `{model: qwen3-8b}`. Default: all
    rows."""
    window: PositiveInt | str | None = None
    """[Keeps the newest rows](logs.md#keep-the-newest-rows): a number of them, or an age such as `36h`, `14d` or `4w`.
    Default: all rows."""
    redact: tuple[Text, ...] | None = None
    """Regular expressions whose matches are [blanked out](logs.md#redact) before anything is stored. Default: none."""
    weight: PositiveFloat = 1.0
    """How many times each row is trained on in one epoch. It may be a fraction."""
    max_lost: float = Field(default=0.25, ge=0, le=1)
    """Ingest stops if more than this share of the rows has disappeared from the source since the last run."""
    max_dropped: float = Field(default=0.5, ge=0, le=1)
    """Ingest stops if more than this share of the rows cannot be used."""
    skip_chunks: Annotated[tuple[Annotated[int, Field(ge=0)], ...], OneOrMore] = ()
    """The numbers of chunks to leave out, such as one that always fails."""
    upstream: Annotated[str, Field(pattern=r"^[\w.-]+(/[\w.-]+)*$")] | None = None
    """The key of your own Dagster asset that writes the dataset's files, such as `warehouse/chat_logs`. The dataset's
    `source` asset then depends on it."""

    @field_validator("path")
    @classmethod
    def _refuse_secret(cls, path: str) -> str:
        if has_secret(path):  # the path is shown in messages and metadata, and stored with dropped rows
            raise ValueError("write it without a password or a signature, and give credentials in the environment")
        return path

    @field_validator("where")
    @classmethod
    def _check_conditions(cls, where: dict[str, Any] | None) -> dict[str, Any] | None:
        for name, wanted in (where or {}).items():
            if isinstance(wanted, dict) and wanted.keys() == {"not"}:
                wanted = wanted["not"]
            if any(isinstance(value, dict | list) for value in (wanted if isinstance(wanted, list) else [wanted])):
                raise ValueError(
                    f"'{name}' needs a value, a list of values, or {{not: ...}}. Write a nested field with dots, as in "
                    "`request.model: qwen3-8b`"
                )
        return where or None

    @field_validator("window", mode="before")
    @classmethod
    def _to_rows_or_age(cls, window: Any) -> int | str | None:
        """Return a number of rows, or an age in its short form, such as "7d" for "7 days"."""
        if window is None:
            return None
        found = re.fullmatch(r"(\d{1,12}) *(?:rows|(h)(?:ours?)?|(d)(?:ays?)?|(w)(?:eeks?)?)?", str(window).strip())
        if not found or not int(found[1]):
            raise ValueError("write a number of rows such as 200000, or an age such as 36h, 14d or 4w")
        unit = "".join(found.groups("")[1:])
        return f"{int(found[1])}{unit}" if unit else int(found[1])

    @field_validator("redact", mode="before")
    @classmethod
    def _check_patterns(cls, redact: Any) -> Any:
        patterns = [redact] if isinstance(redact, str) else redact
        for pattern in patterns if isinstance(patterns, list | tuple) else ():
            if not isinstance(pattern, str):  # YAML reads [0-9] as a list, and 0123 as a number
                raise ValueError("put each regular expression in single quotes")
            try:
                re.compile(pattern.strip())
            except (re.error, OverflowError) as error:
                raise ValueError(f"it holds an invalid regular expression: {error}") from None
        return patterns or None

    @model_validator(mode="before")
    @classmethod
    def _limit_placeholders(cls, keys: Any) -> Any:
        """Make `synthesize` the default of `limit`, so that raising it adds rows to the same dataset."""
        if isinstance(keys, dict) and keys.get("synthesize") and not keys.get("limit"):
            return keys | {"limit": keys["synthesize"]}
        return keys

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if (self.path == SYNTHESIZED) != bool(self.synthesize):
            raise ValueError("give either `path`, or `synthesize` with a number of prompts")
        if self.limit and self.window and not self.synthesize:
            raise ValueError("`limit` reads the first rows, and `window` keeps the newest. Remove one")
        return self


class AnswerSettings(Section):
    regenerate: bool = False
    """`true` lets the target write the answers, in place of those in the dataset. The other keys of this section apply
    only then."""
    samples: int = Field(default=1, ge=1, le=64)
    """The number of [answers to each prompt](more-data.md#several-answers-to-each-prompt), at most 64."""
    temperature: float = Field(default=0.7, ge=0, le=2)
    """The sampling temperature. 0 is greedy decoding."""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """The probability mass that nucleus sampling keeps."""
    seed: int = Field(default=0, ge=0)
    """The random seed. Each answer's seed is derived from it, the row and the turn."""
    max_tokens: PositiveInt | None = None
    """The most tokens in an answer. Default: what `tokens.max_length` leaves after the prompt."""
    model: Text | None = None
    """The name under which the server at `url` serves the target. Default: `target.model`."""
    engine: EngineName = "auto"
    """The engine that generates the answers when there is no `url`: `vllm` or `torch`. `auto` uses vLLM if it is
    installed."""
    engine_args: dict[str, JsonValue] | None = None
    """Arguments for `vllm.LLM` when it generates answers. Default: `states.engine_args`."""
    url: Text | None = None
    """The address of an OpenAI-compatible server that generates the answers, in place of a local engine."""
    api: Annotated[Literal["auto", "completions", "chat"], AnyCase] = "auto"
    """The endpoint of the server at `url`: `completions` or `chat`. `auto` uses `completions` for vLLM and SGLang,
    and `chat` for any other."""
    concurrency: Concurrency | None = None
    """The number of requests in flight, at most 4096. Default: 64 for a URL, 1024 for vLLM or 512 for each of
    its replicas, 16 for torch."""
    float8: bool | None = None
    """Whether vLLM answers with [float8 weights and a float8 cache](answers.md#speed), if the target passes a check.
    That changes the answers' distribution slightly. Default: `true` for a large dense target on a Hopper GPU."""
    replicas: int | None = Field(default=None, ge=1, le=16)
    """The number of [copies of vLLM that share the GPU](answers.md#speed). Default: up to 4 for a small dense target,
    and otherwise 1."""
    wait_seconds: float = Field(default=1800, ge=0, le=10**6)
    """How long to keep retrying while the server at `url` is starting, or keeps failing one request."""

    @field_validator("url")
    @classmethod
    def _to_base_url(cls, url: str | None) -> str | None:
        """Return the API's base URL, also when the address of one endpoint was given."""
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("write a URL such as http://127.0.0.1:8000/v1")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("write it with no password or query, and put its key in HS_ASSETS_API_KEY")
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"

    @model_validator(mode="after")
    def _refuse_replicas_in_float8(self) -> Self:
        if self.float8 and (self.replicas or 1) > 1:
            raise ValueError("write `float8: true` for a large target or `replicas` for a small one, but not both")
        return self

    @model_validator(mode="after")
    def _refuse_greedy_samples(self) -> Self:
        if self.samples > 1 and not self.temperature:
            raise ValueError("every sample would be the same at `temperature: 0`. Raise that, or remove `samples`")
        return self


class TokenSettings(Section):
    max_length: int = Field(default=4096, ge=8)
    """The most tokens in a training sample. Longer samples are truncated and counted. Default: 4096, or the target's
    context length if that is shorter."""
