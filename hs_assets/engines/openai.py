"""Generates answers on an OpenAI-compatible server."""

import logging
import os
import queue
import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, Literal, TypeVar

import requests
from pydantic import BaseModel, Field, Json, NonNegativeInt, TypeAdapter, ValidationError

from hs_assets.conversations.conversation import Message, template_options_of
from hs_assets.engines.chat_messages import chat_messages
from hs_assets.engines.generation import GenerationRequest, Reply
from hs_assets.recipe.data import AnswerSettings, TargetSettings
from hs_assets.utils.errors import UserError

KEY_VARIABLE = "HS_ASSETS_API_KEY"  # not OPENAI_API_KEY, which would be sent to whichever server a recipe names
FIRST_PAUSE = 0.25  # seconds before the first retry. It doubles with each one
LONGEST_PAUSE = 30.0
CONNECT_SECONDS = 10
ANSWER_SECONDS = 3600
NOTICE_SECONDS = 60  # between warnings that the server is failing
RETRIED_STATUSES = (408, 409, 429)  # besides all from 500 up
MAX_REPLY_BYTES = 32 << 20
TAKE_TOKEN_IDS = ("vllm", "sglang")  # the servers, by `owned_by`, whose completions take and return token ids
# The fields that a strict server may refuse, in the order in which they are given up. Each has the name that is tried
# in its place, or None if it is left out.
OPTIONAL_FIELDS = {
    **dict.fromkeys(("return_token_ids", "seed", "top_k", "min_p", "repetition_penalty")),
    "max_tokens": "max_completion_tokens",
    **dict.fromkeys(("skip_special_tokens", "stop_token_ids")),
    "reasoning_content": "reasoning",
    "reasoning": None,
}

Parsed = TypeVar("Parsed")

logger = logging.getLogger(__name__)


class _Model(BaseModel):
    id: str
    root: str | None = None
    owned_by: str | None = None


class _Models(BaseModel):
    data: list[_Model] = Field(min_length=1)


def _parse_models(content: bytes) -> list[_Model]:
    """Return the models in a reply, which some servers give as a bare list."""
    reply = TypeAdapter(dict[str, Any] | list[Any]).validate_json(content)
    return _Models.model_validate(reply if isinstance(reply, dict) else {"data": reply}).data


class _Function(BaseModel):
    name: str
    arguments: Json[dict[str, Any]] | dict[str, Any] | str = Field(union_mode="left_to_right")


class _Call(BaseModel):
    function: _Function


class _Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # a server may send both names, with null or nothing under one
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    # A server that is shutting down ends its requests with "abort", which must not pass for an answer.
    finish_reason: Literal["stop", "eos", "eos_token", "tool_calls", "function_call", "length", "content_filter"]
    text: str | None = None
    message: _Message = _Message()
    token_ids: list[NonNegativeInt] | None = None
    # SGLang's chat API has these two in place of `token_ids` and the completion's `prompt_token_ids`.
    response_token_ids: list[NonNegativeInt] | None = None
    prompt_token_ids: list[int] | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    prompt_token_ids: list[int] | None = None


class _Refused(UserError):
    """The server refused a request, and would refuse it again."""

    def __init__(self, message: str, status: int, reply: str) -> None:
        super().__init__(message)
        self.status = status
        self.words = set(re.findall(r"\w+", reply))  # those of the whole reply, which the message may cut short


class _TemporaryFailure(Exception):
    """A request failed in a way that may pass. The message is a clause about the server."""

    def __init__(self, problem: str, retry_after: float = 0.0) -> None:
        super().__init__(problem)
        self.retry_after = retry_after  # the seconds that the server asked us to wait


class OpenAIEngine:
    """A generation engine that sends each request to the server at `answers.url`."""

    def __init__(self, settings: AnswerSettings, target: TargetSettings) -> None:
        self._settings = settings
        self._target = target
        self._url = str(settings.url)
        self._model = settings.model or target.model
        self._chat = settings.api != "completions"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds characters that a key cannot. Set it again.")
        self.concurrency = settings.concurrency or 64
        self._finished: queue.SimpleQueue[tuple[int, Reply] | Exception] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._next_notice = 0.0
        self._refused_fields: frozenset[str] = frozenset()

    def connect(self) -> None:
        """Wait for the server, and make sure that it serves the target."""
        try:
            models = self._call("models", None, _parse_models)
        except _Refused as refusal:
            if refusal.status in (404, 405):  # it has no list of models, and will check the name itself
                return
            raise
        wanted = _last_part(self._model)
        named = [model for model in models if model.id == self._model]
        named = named or [model for model in models if wanted in (_last_part(model.id), _last_part(model.root or ""))]
        if not named:
            raise UserError(
                f"{self._url} does not serve {self._model}, but {', '.join(model.id for model in models):.300}. "
                "If one of those is the target, give its name in answers.model."
            )
        self._model = named[0].id
        if self._settings.api == "auto":
            self._chat = named[0].owned_by not in TAKE_TOKEN_IDS

    def submit(self, key: int, request: GenerationRequest) -> None:
        def work() -> None:
            try:
                self._finished.put((key, self._ask(request)))
            except Exception as error:
                self._finished.put(error)

        threading.Thread(target=work, daemon=True).start()  # a pool would make Ctrl-C wait for every answer

    def collect(self) -> list[tuple[int, Reply]]:
        try:
            outcome = self._finished.get(timeout=1)
        except queue.Empty:
            return []
        if isinstance(outcome, Exception):
            raise outcome
        return [outcome]

    def close(self) -> None:
        self._closed.set()

    def _is_chat(self, request: GenerationRequest) -> bool:
        """Return whether the chat API is used. It cannot write a user's turn, for which a request has no history."""
        return self._chat and bool(request.history)

    def _body(self, request: GenerationRequest) -> dict[str, Any]:
        body = {name: getattr(request, name) for name in ("max_tokens", "temperature", "top_p", "seed")}
        body |= {"model": self._model, "return_token_ids": True}
        if self._is_chat(request):
            body["messages"] = chat_messages(request.history)
            if request.tools:
                body["tools"] = request.tools
            if options := self._target.template_options | template_options_of(request.history):
                body["chat_template_kwargs"] = options
        else:
            body |= {"prompt": request.prompt_ids, "stop_token_ids": request.stop_ids, "skip_special_tokens": False}
            body |= {"top_k": -1, "min_p": 0, "repetition_penalty": 1}  # or it takes them from the model's files
        return body

    def _ask(self, request: GenerationRequest) -> Reply:
        try:
            answer = self._complete(self._body(request))
        except _Refused as refusal:
            if "chat_template_kwargs" in refusal.words:
                raise UserError(
                    f"{refusal} Without chat_template_kwargs, it would answer another prompt than the one that is "
                    "trained on. Set answers.api: completions, or use another server."
                ) from None
            raise UserError(
                f"{refusal} It was asked for up to {request.max_tokens} tokens after {len(request.prompt_ids)}, "
                f"for row {request.row_id!r:.80}. If that is too long for it, lower tokens.max_length."
            ) from None
        choice = answer.choices[0]
        if (answer.prompt_token_ids or choice.prompt_token_ids) not in (None, request.prompt_ids):
            raise UserError(
                f"{self._url} turns row {request.row_id!r:.80} into other tokens than the recipe's chat template "
                "does. Give it the same template, or set answers.api: completions."
            )
        cut = choice.finish_reason in ("length", "content_filter")
        token_ids = choice.token_ids or choice.response_token_ids or None
        return Reply(cut, token_ids, _message(choice) if self._is_chat(request) or not token_ids else None)

    def _complete(self, body: dict[str, Any]) -> _Completion:
        """Return the server's completion. While it refuses the request, optional fields are given up one by one.

        Later requests go without those fields, but only once that has helped: a prompt may simply be too long.
        """
        path = "chat/completions" if "messages" in body else "completions"
        refused = self._refused_fields
        first_refusal = None
        while True:
            sent = _without_fields(body, refused)
            try:
                completion = self._call(path, sent, _Completion.model_validate_json)
                break
            except _Refused as refusal:
                field = _field_to_give_up(sent, refusal)
                # A refusal that names a field says nothing of why the request fails without it.
                is_explained = field in refusal.words and field != "max_tokens"
                first_refusal = None if is_explained else first_refusal or refusal
                if not field:
                    raise first_refusal or refusal from None
                refused |= {field}
        if new_fields := refused - self._refused_fields:
            self._refused_fields |= new_fields
            logger.warning("%s refuses %s, so requests go without.", self._url, " and ".join(sorted(new_fields)))
        return completion

    def _call(self, path: str, body: dict[str, Any] | None, parse: Callable[[bytes], Parsed]) -> Parsed:
        """Return the parsed reply. It retries, with back-off, until this request has failed for `wait_seconds`."""
        deadline = None
        pause = FIRST_PAUSE
        while True:
            try:
                return self._attempt(path, body, parse)
            except _TemporaryFailure as failure:
                problem = str(failure)
                delay = max(failure.retry_after, pause * random.uniform(0.5, 1))
            deadline = deadline or time.monotonic() + self._settings.wait_seconds
            left = deadline - time.monotonic()
            if left > 0 and time.monotonic() >= self._next_notice:
                self._next_notice = time.monotonic() + NOTICE_SECONDS
                logger.warning("Waiting up to %.0f s for %s: %s.", left, self._url, problem)
            if left <= 0 or self._closed.wait(min(left, delay)):
                raise UserError(
                    f"Gave up on {self._url}/{path} after {self._settings.wait_seconds:g} s (answers.wait_seconds): "
                    f"{problem}. Finished rows are kept, and the same command resumes."
                )
            pause = min(2 * pause, LONGEST_PAUSE)

    def _attempt(self, path: str, body: dict[str, Any] | None, parse: Callable[[bytes], Parsed]) -> Parsed:
        """Send the request once, and return the parsed reply. Raises _TemporaryFailure if a retry may succeed."""
        try:
            status, headers, content = self._send(path, body)
            if status == 200:
                return parse(content)
        except requests.exceptions.SSLError as error:
            raise UserError(f"Cannot trust {self._url}: {self._quote(str(error))}. Check answers.url.") from None
        except requests.RequestException as error:
            raise _TemporaryFailure(f"it did not answer ({type(error).__name__})") from None
        except ValidationError as error:
            raise _TemporaryFailure(f"its answer was not OpenAI's ({error.errors()[0]['msg']})") from None
        reply = content.decode(errors="replace")
        problem = f"it answered {status}: {self._quote(reply)}"
        if status < 500 and status not in RETRIED_STATUSES:
            hint = f"Put its key in {KEY_VARIABLE}." if status in (401, 403) else "Check answers.url."
            raise _Refused(f"{self._url}/{path} refused a request, {problem}. {hint}", status, reply)
        retry_after = 0.0
        with suppress(ValueError):
            retry_after = float(int(headers.get("Retry-After", "")))
        raise _TemporaryFailure(problem, retry_after)

    def _send(self, path: str, body: dict[str, Any] | None) -> tuple[int, Any, bytes]:
        with requests.request(
            "POST" if body else "GET",
            f"{self._url}/{path}",
            json=body,
            auth=self._authorize,
            timeout=(CONNECT_SECONDS, ANSWER_SECONDS if body else CONNECT_SECONDS),
            allow_redirects=False,  # conversations go only where the recipe says
            stream=True,
        ) as response:
            content = bytearray()
            for block in response.iter_content(1 << 16):
                content += block
                if len(content) > MAX_REPLY_BYTES:
                    raise UserError(f"{self._url}/{path} sent an answer of over 32 MiB. Check answers.url.")
            return response.status_code, response.headers, bytes(content)

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _quote(self, text: str) -> str:
        """Return the server's text, made safe to show. Some servers repeat a key that they refuse."""
        text = " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:400]
        return "".join(filter(str.isprintable, text))


def _without_fields(fields: dict[str, Any], refused: frozenset[str]) -> dict[str, Any]:
    """Return a request's body, or one of its messages, with the refused fields renamed or left out."""
    sent = {}
    for field, value in fields.items():
        name: str | None = field
        while name is not None and name in refused:
            name = OPTIONAL_FIELDS[name]
        if name:
            sent[name] = [_without_fields(message, refused) for message in value] if name == "messages" else value
    return sent


def _field_to_give_up(sent: dict[str, Any], refusal: _Refused) -> str | None:
    """Return the optional field that the refusal names, or else the first that was sent, or None if none would help."""
    if refusal.status not in (400, 422):
        return None
    names = set(sent).union(*sent.get("messages", ()))
    if "max_completion_tokens" not in refusal.words:  # a server that ignored the new name would write without a limit
        names.discard("max_tokens")
    optional = [field for field in OPTIONAL_FIELDS if field in names]
    return min(optional, key=lambda field: field not in refusal.words, default=None)


def _last_part(name: str) -> str:
    return PurePosixPath(name).name.lower()


def _message(choice: _Choice) -> Message:
    """Return a server's answer as a message of a conversation."""
    given = choice.message
    message: Message = {"role": "assistant", "content": choice.text or given.content or ""}
    if reasoning := given.reasoning or given.reasoning_content:
        message["reasoning_content"] = reasoning
    functions = [call.function for call in given.tool_calls or () if isinstance(call.function.arguments, dict)]
    if functions:
        message["tool_calls"] = [{"type": "function", "function": dict(function)} for function in functions]
    return message
