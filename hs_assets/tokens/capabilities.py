"""Find out how a chat template wants its messages, by showing it a few, and put conversations that way."""

import hashlib
import json
from collections import deque
from datetime import date
from itertools import product
from typing import Any

from hs_assets.conversations.conversation import InvalidRow, Message
from hs_assets.tokens.preamble import NULL_CONTENT, fixed_date
from hs_assets.utils.errors import first_line

Tools = list[dict[str, Any]] | None

# Stand-ins that no template holds or changes.
SYSTEM, QUESTION, THOUGHT, ANSWER, VALUE, RESULT = (f"7c1e9a0b{n}x" for n in range(6))
PRIVATE = ("token_ids", "tokenizer", "cut", "train")  # keys of a message that are for the sampler alone
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
NO_TOOLS = "template cannot show tool calls"

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": _PARAMETERS}}]


def said(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def calling(*values: str, content: str = "", **more: Any) -> Message:
    calls = [{"type": "function", "function": {"name": "find", "arguments": {"key": value}}} for value in values]
    return said("assistant", content, tool_calls=calls, **more)


class TemplateCapabilities:
    """Raises Unusable if the template fails on a plain exchange."""

    def __init__(self, tokenizer: Any, text: str | None, options: dict[str, Any], today: date) -> None:
        self._tokenizer = tokenizer
        self._text, self._options = text, options
        source = str(text or tokenizer.chat_template)  # a tokenizer may have several templates
        self._date = fixed_date(today, f"{source} {options}") if "strftime_now" in source else ""
        self._parts = self._text_arguments = self._short_ids = False
        self._no_content: str | None = ""
        self._text_beside_reasoning = True
        question, answer = said("user", QUESTION), said("assistant", ANSWER)
        for parts in (False, True):
            self._parts = parts
            if self._shows([question], QUESTION, prompt=True) and self._shows([question, answer], ANSWER):
                break
        else:
            self._parts = False
            self.render([question, answer])
            raise InvalidRow("template error", "it leaves out the question or the answer")
        first, late = said("system", SYSTEM), said("system", VALUE)
        self._system = self._shows([first, question], SYSTEM, prompt=True)
        self._late_system = self._shows([first, question, answer, late, question], SYSTEM, VALUE, prompt=True)
        self.shows_reasoning = any(
            self._shows([*before, question, answer | {"reasoning_content": THOUGHT}], THOUGHT)
            for before in ([], [question, answer])
        )
        self._no_calls = self._learn_calls()
        self._parallel_calls = self._shows([question, calling(VALUE, RESULT)], VALUE, RESULT, tools=TOOLS)
        asked = answer if self._no_calls else calling(VALUE)
        self._results = self._shows([question, asked, said("tool", RESULT)], RESULT, tools=TOOLS, prompt=True)
        both = calling(VALUE, content=ANSWER, reasoning_content=THOUGHT)
        self._text_beside_reasoning = self._shows([question, both], tools=TOOLS)

    def fit(self, messages: list[Message]) -> list[Message]:
        """The conversation with system text only where the template shows it. Assistant turns stay as they are.

        Raises Unusable if the template would silently leave out a call or a result.
        """
        for message in messages:
            calls = len(message.get("tool_calls") or ())
            if calls and self._no_calls:
                raise InvalidRow(NO_TOOLS, self._no_calls)
            if calls > 1 and not self._parallel_calls:
                raise InvalidRow(NO_TOOLS, "it takes one call in a turn")
            if message["role"] == "tool" and not self._results:
                raise InvalidRow(NO_TOOLS, "it has no place for a tool's result")
        if self._late_system or all(message["role"] != "system" for message in messages[self._system :]):
            return messages
        groups: list[tuple[Message, list[str]]] = []
        joins = False  # whether the last group holds system text that a user turn should join
        for message in messages:
            role, last = message["role"], groups[-1][0]["role"] if groups else None
            if role == "system" and not (self._system and last in (None, "system")):
                message, joins = message | {"role": "user"}, True
            if last == message["role"] and (role == "system" or (role == "user" and joins)):
                groups[-1][1].append(message["content"])
            else:
                groups.append((message, [message["content"]]))
            joins = joins and role == "system"
        return [message | {"content": "\n\n".join(texts)} for message, texts in groups]

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        shown = [self._message(message) for message in messages]
        if self._short_ids:
            _give_short_ids(shown)
        try:
            options = {"chat_template": self._template_for(shown, tools), **self._options}
            return self._tokenizer.apply_chat_template(
                shown, tools=tools or None, tokenize=False, add_generation_prompt=prompt, **options
            )
        except Exception as error:  # a template is a program: it may raise anything at a row it dislikes
            raise InvalidRow("template error", first_line(error)) from None

    def attempt(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Empty where the template refuses."""
        try:
            return self.render(messages, tools, prompt)
        except InvalidRow:
            return ""

    def _template_for(self, shown: list[Message], tools: Tools) -> str | None:
        """Return the template's text with the preambles that it needs. None stands for the tokenizer's own."""
        has_null = any(message["content"] is None for message in shown)
        preamble = self._date + (NULL_CONTENT if has_null else "")
        if not preamble:
            return self._text
        return preamble + self._tokenizer.get_chat_template(self._text, tools or None)

    def _shows(self, messages: list[Message], *wanted: str, tools: Tools = None, prompt: bool = False) -> bool:
        text = self.attempt(messages, tools, prompt)
        return bool(text) and all(word in text for word in wanted)

    def _learn_calls(self) -> str:
        """Choose the form in which the template prints a call best. Returns why it cannot, if it cannot."""
        exchange = [said("user", QUESTION), calling(VALUE), said("tool", RESULT)]
        forms = list(product([False, True], [False, True], ["", None]))
        faults = {}
        for form in forms:
            self._short_ids, self._text_arguments, self._no_content = form
            call = self.attempt(exchange[:2], TOOLS).partition(QUESTION)[2]
            if VALUE in call:
                printed = ("None" in call) + (f"'{VALUE}'}}" in call) + (f'\\"{VALUE}' in call)
                results = self._shows(exchange, RESULT, tools=TOOLS, prompt=True)
                faults[form] = (not results, printed, form[:2], len(call))  # "" may print an extra, empty turn
        self._short_ids, self._text_arguments, self._no_content = min(faults, key=faults.__getitem__, default=forms[0])
        if faults:
            return ""
        try:
            self.render(exchange[:2], TOOLS)
        except InvalidRow as problem:
            return problem.detail
        return "it leaves them out"

    def _message(self, message: Message) -> Message:
        if len(message) == 2 and not self._parts:
            return message
        shown = {key: value for key, value in message.items() if key not in PRIVATE and value is not None}
        reasoning = shown.pop("reasoning_content", "")
        if calls := shown.pop("tool_calls", None):
            shown["tool_calls"] = [self._call(call) for call in calls]
            if reasoning and shown["content"] and not self._text_beside_reasoning:
                reasoning, shown["content"] = f"{reasoning}\n\n{shown['content']}", ""
            shown["content"] = shown["content"] or self._no_content
        if self._parts and shown["content"] is not None:
            shown["content"] = [{"type": "text", "text": shown["content"]}]
        return shown | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else shown

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if self._text_arguments:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | {"function": function}


def _give_short_ids(messages: list[Message]) -> None:
    """Nine letters and digits, which suit every template that asks for ids. A result with none answers in order."""

    def short(name: str) -> str:
        return name if len(name) == 9 and name.isalnum() else hashlib.blake2b(name.encode()).hexdigest()[:9]

    waiting: deque[dict[str, Any]] = deque()
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            waiting = deque(message.get("tool_calls", ()))
            for number, call in enumerate(waiting):
                call["id"] = short(call.get("id") or f"{number}:{call['function']}")
        elif message["role"] == "tool" and waiting:
            call = waiting.popleft()
            named = {"tool_call_id": short(message.get("tool_call_id") or call["id"])}
            messages[place] = {"name": call["function"]["name"], **message, **named}
