"""The keys that decide a recipe's tokens."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, field_validator

from hs_assets.recipe.section import AnyCase, Concurrency, Engine, OneOrMore, Section, Text
from hs_assets.utils.errors import has_secret

MODEL_IS_A_URL = (
    "is a URL, and models are not read from one. Give a hub id such as Qwen/Qwen3-8B, or copy it to a folder."
)


class TargetSettings(Section):
    model: Text
    """A hub id or a folder."""
    revision: Text | None = None
    """A hub branch, tag or commit. Default: the newest at the first run."""
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], AnyCase] = "auto"
    """`bfloat16`, `float16` or `float32`."""
    trust_remote_code: bool = False
    """Run the model's own code."""
    chat_template: Text | None = None
    """A Jinja file. Default: the target's."""
    template_options: dict[str, JsonValue] = {}
    """Variables for the template, such as `enable_thinking`."""


class Columns(Section):
    messages: Text | None = None
    """The column that holds a list of turns. Default: recognised."""
    system: Text | None = None
    """The column of system prompts. Default: recognised."""
    user: Text | None = None
    """The column of prompts. Default: recognised."""
    assistant: Text | None = None
    """The column of answers. Default: recognised."""
    id: Text | None = None
    """The column of row ids. Default: recognised."""


class DatasetSettings(Section):
    path: Text
    """A file, folder, glob, `hf://datasets/...` or other fsspec URL; or a ModelOpt dump."""
    chunk_rows: PositiveInt = 2048
    """Rows in a chunk, which is one partition."""
    limit: PositiveInt | None = None
    """Read only the first so many rows, dropped ones included. Default: all."""
    columns: Columns = Columns()
    config: Text | None = None
    """A hub dataset's configuration. Default: the dataset's default."""
    split: Text | None = None
    """The split of a dataset that has several. Default: recognised."""
    revision: Text | None = None
    """A hub dataset's branch, tag or commit. Default: the newest."""
    weight: PositiveFloat = 1.0
    """How often each row is trained on in an epoch."""
    max_lost: float = Field(default=0.25, ge=0, le=1)
    """The share of rows that may leave the source between runs before ingest stops."""
    max_dropped: float = Field(default=0.5, ge=0, le=1)
    """The share of rows that may be unusable before ingest stops."""
    skip_chunks: Annotated[tuple[Annotated[int, Field(ge=0)], ...], OneOrMore] = ()
    """Numbers of chunks to leave out, such as one that always fails."""

    @field_validator("path")
    @classmethod
    def _without_secret(cls, path: str) -> str:
        if has_secret(path):  # it is shown in messages and metadata, and stored with dropped rows
            raise ValueError("write it without a password or a signature, and give credentials in the environment")
        return path


class AnswerSettings(Section):
    regenerate: bool = False
    """Let the target write the answers. The other keys count only with this."""
    temperature: float = Field(default=0.7, ge=0, le=2)
    """0 is greedy."""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """Nucleus sampling."""
    seed: int = Field(default=0, ge=0)
    """Each answer's own seed follows from this, its row and its turn."""
    max_tokens: PositiveInt | None = None
    """The longest answer. Default: what `tokens.max_length` leaves."""
    model: Text | None = None
    """The server's name for the target. Default: `target.model`."""
    engine: Engine = "auto"
    """`vllm` or `torch`, in this process. `auto` is vLLM where it is installed."""
    engine_args: dict[str, JsonValue] | None = None
    """Arguments of `vllm.LLM`. Default: `states.engine_args`."""
    url: Text | None = None
    """An OpenAI-compatible server, which replaces the engine."""
    api: Annotated[Literal["auto", "completions", "chat"], AnyCase] = "auto"
    """`completions` or `chat`. `auto` is `completions` for vLLM, and else `chat`."""
    concurrency: Concurrency | None = None
    """Requests in flight, 4096 at most. Default: 64 for a URL, 1024 for vLLM, 16 for torch."""
    wait_seconds: float = Field(default=1800, ge=0, le=10**6)
    """How long a server may be starting, or failing one request."""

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
    """Tokens in a sample. Longer ones are truncated and counted. Default: 4096, or the target's positions if
    fewer."""
