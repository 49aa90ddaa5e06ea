"""Find out what a chat template can show, by rendering probe messages, and adapt conversations to it."""

import hashlib
import json
from collections import deque
from datetime import date
from itertools import product
from typing import Any, NamedTuple

from hs_assets.conversations.conversation import InvalidRow, Message
from hs_assets.tokens.preamble import NULL_CONTENT, fixed_date
from hs_assets.utils.errors import first_line

Tools = list[dict[str, Any]] | None

# Probe texts that no template holds or changes.
SYSTEM, QUESTION, THOUGHT, ANSWER, VALUE, RESULT = (f"7c1e9a0b{n}x" for n in range(6))
# Keys of a message that no template is shown.
INTERNAL_KEYS = ("token_ids", "prompt_token_ids", "tokenizer", "cut", "train", "prefill", "template_options")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
NO_TOOLS = "template cannot show tool calls"

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": _PARAMETERS}}]


def make_message(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def make_call(*values: str, content: str = "", **more: Any) -> Message:
    """Return an assistant's message that calls the probe tool once with each value."""
    calls = [{"type": "function", "function": {"name": "find", "arguments": {"key": value}}} for value in values]
    return make_message("assistant", content, tool_calls=calls, **more)


USER_TURN = make_message("user", QUESTION)
ASSISTANT_TURN = make_message("assistant", ANSWER)


class _CallForm(NamedTuple):
    """How tool calls are handed to a template."""

    short_ids: bool = False  # whether each call gets an id of nine characters
    text_arguments: bool = False  # whether the arguments are JSON text, and not an object
    empty_content: str | None = ""  # the content of a turn that holds nothing but calls


class TemplateCapabilities:
    """Renders messages in the form that one template needs. Raises InvalidRow if it fails on a plain exchange.

    `text` is the recipe's template, or None for the tokenizer's own.
    """

    def __init__(self, tokenizer: Any, text: str | None, options: dict[str, Any], today: date) -> None:
        self._tokenizer = tokenizer
        self._text = text
        self._options = options
        source = str(text or tokenizer.chat_template)  # a tokenizer may have several templates
        self._date_preamble = fixed_date(today, f"{source} {options}") if "strftime_now" in source else ""
        # The form of the messages. The probes render with it, and change it as they learn.
        self._content_as_parts = False
        self._call_form = _CallForm()
        self._takes_text_beside_reasoning = True
        self._probe_content()
        self._probe_system_and_reasoning()
        self._probe_tools()

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Return the messages with system text only where the template shows it. Assistant turns stay as they are.

        Raises InvalidRow if the template would silently leave out a tool call or a result.
        """
        self._refuse_unshown_tools(messages)
        may_not_be_system = messages[1:] if self._shows_first_system else messages
        if self._shows_later_system or all(message["role"] != "system" for message in may_not_be_system):
            return messages
        return self._merge_system_turns(messages)

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Return the template's text for the messages, or raise InvalidRow. `prompt` adds the generation prompt."""
        shown = [self._prepare(message) for message in messages]
        if self._call_form.short_ids:
            _give_short_ids(shown)
        try:
            options = {"chat_template": self._template_for(shown, tools), **self._options}
            return self._tokenizer.apply_chat_template(
                shown, tools=tools or None, tokenize=False, add_generation_prompt=prompt, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRow("template error", first_line(error)) from None

    def try_render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Return what `render` does, or an empty text if the template refuses."""
        try:
            return self.render(messages, tools, prompt)
        except InvalidRow:
            return ""

    def _shows(self, messages: list[Message], *wanted: str, tools: Tools = None, prompt: bool = False) -> bool:
        """Return whether the template accepts the messages, and prints each of the wanted texts."""
        text = self.try_render(messages, tools, prompt)
        return bool(text) and all(word in text for word in wanted)

    def _probe_content(self) -> None:
        """Find out whether the template takes content as text, or only as a list of parts."""
        exchange = [USER_TURN, ASSISTANT_TURN]
        for as_parts in (False, True):
            self._content_as_parts = as_parts
            if self._shows([USER_TURN], QUESTION, prompt=True) and self._shows(exchange, ANSWER):
                return
        self._content_as_parts = False
        self.render(exchange)  # this raises the template's own error, if it has one
        raise InvalidRow("template error", "it leaves out the question or the answer")

    def _probe_system_and_reasoning(self) -> None:
        first = make_message("system", SYSTEM)
        later = make_message("system", VALUE)
        self._shows_first_system = self._shows([first, USER_TURN], SYSTEM, prompt=True)
        self._shows_later_system = self._shows(
            [first, USER_TURN, ASSISTANT_TURN, later, USER_TURN], SYSTEM, VALUE, prompt=True
        )
        self.shows_reasoning = any(
            self._shows([*history, USER_TURN, ASSISTANT_TURN | {"reasoning_content": THOUGHT}], THOUGHT)
            for history in ([], [USER_TURN, ASSISTANT_TURN])
        )

    def _probe_tools(self) -> None:
        self._why_no_calls = self._choose_call_form()
        self._shows_parallel_calls = self._shows([USER_TURN, make_call(VALUE, RESULT)], VALUE, RESULT, tools=TOOLS)
        before_result = ASSISTANT_TURN if self._why_no_calls else make_call(VALUE)
        with_result = [USER_TURN, before_result, make_message("tool", RESULT)]
        self._shows_results = self._shows(with_result, RESULT, tools=TOOLS, prompt=True)
        with_both = make_call(VALUE, content=ANSWER, reasoning_content=THOUGHT)
        self._takes_text_beside_reasoning = self._shows([USER_TURN, with_both], tools=TOOLS)

    def _choose_call_form(self) -> str:
        """Set the form in which the template prints a call best. Return why it prints none, or else an empty text."""
        exchange = [USER_TURN, make_call(VALUE), make_message("tool", RESULT)]
        penalties = {}
        for values in product([False, True], [False, True], ["", None]):
            form = self._call_form = _CallForm(*values)
            call = self.try_render(exchange[:2], TOOLS).partition(QUESTION)[2]
            if VALUE not in call:
                continue
            # A wrong form prints Python's None, a Python dict, or JSON that was encoded twice.
            misprints = sum(sign in call for sign in ("None", f"'{VALUE}'}}", f'\\"{VALUE}'))
            hides_result = not self._shows(exchange, RESULT, tools=TOOLS, prompt=True)
            # The length comes last, since a content of "" may print an extra, empty turn.
            penalties[form] = (hides_result, misprints, form.short_ids, form.text_arguments, len(call))
        self._call_form = min(penalties, key=penalties.__getitem__, default=_CallForm())
        if penalties:
            return ""
        try:
            self.render(exchange[:2], TOOLS)
        except InvalidRow as problem:
            return problem.detail
        return "it leaves them out"

    def _refuse_unshown_tools(self, messages: list[Message]) -> None:
        for message in messages:
            calls = len(message.get("tool_calls") or ())
            if calls and self._why_no_calls:
                raise InvalidRow(NO_TOOLS, self._why_no_calls)
            if calls > 1 and not self._shows_parallel_calls:
                raise InvalidRow(NO_TOOLS, "it takes one call in a turn")
            if message["role"] == "tool" and not self._shows_results:
                raise InvalidRow(NO_TOOLS, "it has no place for a tool's result")

    def _merge_system_turns(self, messages: list[Message]) -> list[Message]:
        """Return the messages with leading system turns joined, and any other joined to the user turn beside it."""
        groups: list[tuple[Message, list[str]]] = []
        ends_in_system_text = False  # whether the last group holds system text that a user turn should join
        for message in messages:
            role = message["role"]
            last_role = groups[-1][0]["role"] if groups else None
            if role == "system" and not (self._shows_first_system and last_role in (None, "system")):
                message = message | {"role": "user"}
                ends_in_system_text = True
            if last_role == message["role"] and (role == "system" or (role == "user" and ends_in_system_text)):
                groups[-1][1].append(message["content"])
            else:
                groups.append((message, [message["content"]]))
            if role != "system":
                ends_in_system_text = False
        return [message | {"content": "\n\n".join(texts)} for message, texts in groups]

    def _template_for(self, shown: list[Message], tools: Tools) -> str | None:
        """Return the template's text with the preambles that it needs. None stands for the tokenizer's own."""
        has_null = any(message["content"] is None for message in shown)
        preamble = self._date_preamble + (NULL_CONTENT if has_null else "")
        if not preamble:
            return self._text
        return preamble + self._tokenizer.get_chat_template(self._text, tools or None)

    def _prepare(self, message: Message) -> Message:
        """Return the message in the form that the template takes."""
        if len(message) == 2 and not self._content_as_parts:  # only a role and its content
            return message
        shown = {key: value for key, value in message.items() if key not in INTERNAL_KEYS and value is not None}
        reasoning = shown.pop("reasoning_content", "")
        if calls := shown.pop("tool_calls", None):
            shown["tool_calls"] = [self._prepare_call(call) for call in calls]
            if reasoning and shown["content"] and not self._takes_text_beside_reasoning:
                reasoning = f"{reasoning}\n\n{shown['content']}"
                shown["content"] = ""
            shown["content"] = shown["content"] or self._call_form.empty_content
        if self._content_as_parts and shown["content"] is not None:
            shown["content"] = [{"type": "text", "text": shown["content"]}]
        if reasoning:
            shown |= dict.fromkeys(REASONING_KEYS, reasoning)
        return shown

    def _prepare_call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if self._call_form.text_arguments:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | {"function": function}


def _give_short_ids(messages: list[Message]) -> None:
    """Give each call and result an id of nine letters and digits, which suits every template that asks for ids.

    Results without an id answer the calls in order.
    """

    def shorten(call_id: str) -> str:
        return call_id if len(call_id) == 9 and call_id.isalnum() else hashlib.blake2b(call_id.encode()).hexdigest()[:9]

    unanswered: deque[dict[str, Any]] = deque()
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            unanswered = deque(message.get("tool_calls", ()))
            for number, call in enumerate(unanswered):
                call["id"] = shorten(call.get("id") or f"{number}:{call['function']}")
        elif message["role"] == "tool" and unanswered:
            call = unanswered.popleft()
            call_id = shorten(message.get("tool_call_id") or call["id"])
            messages[index] = {"name": call["function"]["name"], **message, "tool_call_id": call_id}
