"""Read what a row says about how it was served: its template options, and whether it continues a stored history."""

from typing import Any

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, first_of
from hs_assets.conversations.formats.responses import MISSING_HISTORY

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
OFF = ("off", "false", "no", "none", "disabled", "0")
ON = ("on", "true", "yes", "enabled", "auto", "adaptive", "1")
NO_REASONING = ("n/a", "na", "null", "nan", "-", "default", "[redacted]", "<redacted>", "redacted")
WORDS = {*EFFORTS, *OFF, *ON, *NO_REASONING}
SWITCHES = ("reasoning", "thinking", "think", "reasoning_mode", "thinking_mode", "thinking_config", "thinkingconfig")
EFFORT_NAMES = ("reasoning_effort", "reasoningeffort")
NAMES = {"chat_template_kwargs", "enable_thinking", *SWITCHES, *EFFORT_NAMES}
HISTORY_NAMES = ("previous_response_id", "previous_interaction_id", "cachedcontent", "cached_content", "session_params")


def is_switch(value: Any) -> bool:
    """Return whether a value under the name `reasoning` says whether or how hard to reason, and is no reasoning."""
    return isinstance(value, str | int) and str(value).strip().lower() in WORDS


def template_options(sources: list[Fields]) -> Fields:
    """Return the chat template's variables that these objects set, sorted by name. The first to set one decides."""
    options: Fields = {}
    for fields in sources:
        if not NAMES.isdisjoint(fields):
            options = _options_in(fields) | options
    return dict(sorted(options.items())) if options else options


def refuse_missing_history(sources: list[Fields]) -> None:
    """Raise InvalidRow if the request continues a conversation that the server had stored."""
    for fields in sources:
        for name in HISTORY_NAMES:
            if name in fields:
                raise InvalidRow(MISSING_HISTORY, name)
        prompt = fields.get("prompt")
        context = fields.get("context") if fields is sources[0] and "response" not in fields else None
        if prompt and "model" in fields and isinstance(context, list) and type(context[0]) is int:  # Ollama's
            raise InvalidRow(MISSING_HISTORY, "it is token ids under `context`")
        if isinstance(prompt, dict) and str(prompt.get("id")).startswith("pmpt_"):
            raise InvalidRow(MISSING_HISTORY, "a stored prompt")
        stored = fields.get("conversation")
        is_named = isinstance(stored, str) and stored.startswith("conv_") and "input" in fields
        if is_named or (isinstance(stored, dict) and stored.keys() == {"id"} and "messages" not in fields):
            raise InvalidRow(MISSING_HISTORY, "conversation")


def _options_in(fields: Fields) -> Fields:
    options: Fields = {}
    for name in (*SWITCHES, *EFFORT_NAMES):
        word = _switch_word(fields.get(name))
        if word in EFFORTS:
            options["reasoning_effort"] = word
        elif word in OFF:
            options["enable_thinking"] = False
    if (word := _switch_word(fields.get("enable_thinking"))) in (*ON, *OFF):
        options["enable_thinking"] = word in ON
    given = decoded(fields.get("chat_template_kwargs"))
    if isinstance(given, dict):
        options |= {str(name): value for name, value in given.items() if value is not None}
    return options


def _switch_word(value: Any) -> str:
    """Return a switch as one word. Each API has an object of its own for it."""
    if isinstance(value, dict):
        settings = fields_of(value)
        if first_of(settings, "thinkingbudget", "thinking_budget") == 0:
            return "off"
        value = first_of(settings, "effort", "thinkinglevel", "thinking_level", "type", "enabled")
    return str(value).strip().lower() if is_switch(value) else ""
