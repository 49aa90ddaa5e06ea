"""Ask a chat template what the model sees before an answer, and what it then generates.

Nothing is known here about any one template, and `{% generation %}` tags are not used: the
boundaries come from rendering a conversation with and without the answer.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from hs_assets.conversations.conversation import Message
from hs_assets.tokens.capabilities import (
    ANSWER,
    ASSISTANT_TURN,
    QUESTION,
    RESULT,
    THOUGHT,
    TOOLS,
    USER_TURN,
    VALUE,
    TemplateCapabilities,
    Tools,
    make_call,
    make_message,
)
from hs_assets.tokens.end_of_turn import Ending, any_of, find_call_ending, find_ending
from hs_assets.tokens.reasoning import ReasoningTags

# Sentinels, which are put into an answer before it is rendered and taken out afterwards.
TAG_ESCAPE = "7c1e9a0bhide"  # inside a reasoning tag that is only text, so that the template does not cut there
TOKEN_BREAK = "7c1e9a0bspell"  # inside text that imitates a turn's marker, so that it does not become that token
REASONING_END = "7c1e9a0bmark"

PROBE_HISTORY = [USER_TURN]
LONG_CONVERSATION = 32  # messages


@dataclass(frozen=True)
class Context:
    """What an answer is rendered after: its history and tools, and the prompt that they give."""

    history: list[Message]
    tools: Tools
    prompt: str


class ChatTemplate:
    """Splits what a template renders into prompts and completions.

    `source` is the template's Jinja, and `stops` are the tokens that end a turn according to the target's files.
    """

    def __init__(self, capabilities: TemplateCapabilities, source: str, tokenizer: Any, stops: Collection[str]) -> None:
        self.capabilities = capabilities
        added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        one_exchange = capabilities.render([USER_TURN, ASSISTANT_TURN])
        next_prompt = capabilities.try_render([USER_TURN, ASSISTANT_TURN, USER_TURN], prompt=True)
        tail = one_exchange.rpartition(ANSWER)[2]
        following = next_prompt.rpartition(ANSWER)[2].partition(QUESTION)[0]
        self.ending = find_ending(tail, following, added, stops, tokenizer.eos_token or "")
        self.call_ending = self._probe_call_ending(added, stops)

        prompt = capabilities.render(PROBE_HISTORY, prompt=True)
        self.tags = ReasoningTags(source, prompt)
        self._knows_reasoning = capabilities.shows_reasoning or self.tags.detected
        self._reasons_when_served = self._probe_reasoning(prompt)
        self._header = self._find_header(None)

        ends = {*stops, self.ending.marker, self.call_ending.marker}
        rendered = f"{one_exchange} {next_prompt} {tokenizer.bos_token}"
        printed = (token for token in added if token in rendered and not self.tags.any_tag.fullmatch(token))
        self.markers = {*printed, *ends.intersection(added)}  # the added tokens from which turns are built
        self._any_marker = any_of(marker for marker in self.markers if len(marker) > 1)

    def prompts(self, messages: list[Message], turns: list[int], tools: Tools) -> Iterator[tuple[str, Context]]:
        """Yield the prompt of each of these turns, and a context in which to render its answer.

        Rendering every history takes quadratic time. So in a long conversation, each prompt is the one before it plus
        the text that the newest exchange adds to the first prompt. That shortcut is taken only where the result is a
        prefix of the real last prompt.
        """
        is_long = turns[-1] > LONG_CONVERSATION
        last_prompt = self.capabilities.try_render(messages[: turns[-1]], tools, prompt=True) if is_long else ""
        first_prompt = prompt = ""
        for number, turn in enumerate(turns):
            if last_prompt and number:
                short_history = messages[: turns[0]] + messages[turns[number - 1] : turn]
                short_prompt = self.capabilities.try_render(short_history, tools, prompt=True)
                extended = prompt + short_prompt[len(first_prompt) :]
                if short_prompt.startswith(first_prompt) and last_prompt.startswith(extended):
                    prompt = extended
                    yield prompt, Context(short_history, tools, short_prompt)
                    continue
            prompt = self.capabilities.render(messages[:turn], tools, prompt=True)
            first_prompt = first_prompt or prompt
            yield prompt, Context(messages[:turn], tools, prompt)

    def completion(self, context: Context, answer: Message) -> list[str]:
        """Return what the model generates after the prompt, including its end of turn, in pieces to encode apart."""
        is_cut = bool(answer.get("cut"))
        calls = answer.get("tool_calls")
        reasoning, gap, content = self._separate_reasoning(answer)
        plain = make_message("assistant", self._escape(content))
        if calls:
            plain["tool_calls"] = json.loads(self._escape(json.dumps(calls, ensure_ascii=False)))
        text = self._render_turn(context, plain, self._with_end_sentinel(self._escape(reasoning), gap), gap)

        before, has_reasoning, after = text.rpartition(REASONING_END)
        is_cut_in_reasoning = is_cut and has_reasoning and not (content or calls)
        after = "" if is_cut_in_reasoning else self._end_turn(after, plain, is_cut)
        return (before + after).replace(TAG_ESCAPE, "").split(TOKEN_BREAK)

    def _probe_call_ending(self, added: Collection[str], stops: Collection[str]) -> Ending:
        called = [USER_TURN, make_call(VALUE)]
        call = self.capabilities.try_render(called, TOOLS)
        if VALUE not in call:
            return self.ending
        with_result = self.capabilities.try_render([*called, make_message("tool", RESULT)], TOOLS)
        following = with_result.rpartition(VALUE)[2].partition(RESULT)[0]
        return find_call_ending(call.rpartition(VALUE)[2], following, added, stops, self.ending)

    def _probe_reasoning(self, prompt: str) -> bool:
        """Return whether the prompt asks for reasoning, or the template expects reasoning that it then leaves out."""
        answer = make_message("assistant", f"{self.tags.opener}{THOUGHT}{self.tags.closer}{ANSWER}")
        text = self.capabilities.try_render([USER_TURN, answer])
        strips_reasoning = ANSWER in text and THOUGHT not in text
        return (self.tags.opener in prompt or strips_reasoning) and not self._closes_reasoning(prompt)

    def _separate_reasoning(self, answer: Message) -> tuple[str, str | None, str]:
        """Return an answer's reasoning, the gap after it, and its content.

        The gap is None unless the reasoning was inline, between tags in the content.
        """
        reasoning = answer.get("reasoning_content") or ""
        inline = self.tags.split(answer["content"], bool(answer.get("cut"))) if self._knows_reasoning else None
        if not inline:
            return reasoning, None, answer["content"]
        inline_reasoning, gap, content = inline
        if self.capabilities.shows_reasoning:  # the template then adds its own line breaks
            inline_reasoning = inline_reasoning.strip("\n")
        if not reasoning:
            reasoning = inline_reasoning
        elif inline_reasoning.strip() not in reasoning:
            reasoning = f"{reasoning}\n{inline_reasoning}"
        return reasoning, gap, content

    def _with_end_sentinel(self, reasoning: str, gap: str | None) -> str:
        """Return the reasoning with REASONING_END before its trailing blanks, or nothing if there is none to show."""
        keeps_empty_block = gap is not None and not self.capabilities.shows_reasoning
        if not reasoning.strip() and not keeps_empty_block:
            return ""
        stripped = reasoning.rstrip()
        return stripped + REASONING_END + reasoning[len(stripped) :]

    def _render_turn(self, context: Context, plain: Message, reasoning: str, gap: str | None) -> str:
        """Return the answer and all that the template prints after it. `plain` is the answer without reasoning."""
        shows_reasoning = self.capabilities.shows_reasoning
        if reasoning and shows_reasoning:
            text = self._render_after_prompt(context, plain, reasoning) or ""
            if REASONING_END in text:
                return text
        body = self._render_after_prompt(context, plain)
        if body is not None:
            return self._prepend_reasoning(context.prompt, body, reasoning, gap) if reasoning else body

        # The template changes the prompt once it has an answer.
        if shows_reasoning and not reasoning:
            # The prompt may open a block that the template closes only around reasoning.
            text = self._render_after_prompt(context, plain, REASONING_END) or ""
            if REASONING_END in text:
                return text.replace(REASONING_END, "")
        if shows_reasoning and context.history is not PROBE_HISTORY:
            # It may keep the prompt of a first turn, which will do if it ends in the same way.
            first_prompt = self.capabilities.render(PROBE_HISTORY, context.tools, prompt=True)
            if context.prompt.endswith(first_prompt[-len(self.tags.closer) :]):
                return self._render_turn(Context(PROBE_HISTORY, context.tools, first_prompt), plain, reasoning, gap)
        return self._prepend_reasoning(context.prompt, self._render_alone(plain, context.tools), reasoning, gap)

    def _prepend_reasoning(self, prompt: str, body: str, reasoning: str, gap: str | None) -> str:
        """Return the body after a reasoning block that we lay out ourselves, if the served model writes one here."""
        tags = self.tags
        is_inline = gap is not None
        empty_block = tags.empty_block.match(body)
        if empty_block:
            body = body[empty_block.end() :]
            if gap is None:
                gap = empty_block[0].partition(tags.closer)[2]
        opens_a_block = (
            self._reasons_when_served or empty_block or (is_inline and not self.capabilities.shows_reasoning)
        )
        if prompt.rstrip().endswith(tags.opener):
            opener = ""
            padding = prompt[len(prompt.rstrip()) :]
        elif reasoning and opens_a_block and not self._closes_reasoning(prompt):
            opener = tags.opener
            padding = "" if empty_block else "\n"
        else:
            return body
        if not is_inline:  # inline reasoning keeps its own layout
            reasoning = (padding if opener else "") + reasoning.strip() + padding
        elif not opener:
            reasoning = reasoning.removeprefix(padding)
        if gap is None:
            gap = padding * 2
        return opener + reasoning + tags.closer + gap + body

    def _render_after_prompt(self, context: Context, plain: Message, reasoning: str = "") -> str | None:
        """Return the text that the answer adds to its prompt, or None if the answer changes the prompt."""
        answer = plain | {"reasoning_content": reasoning} if reasoning else plain
        finished = self.capabilities.render([*context.history, answer], context.tools)
        return finished[len(context.prompt) :] if finished.startswith(context.prompt) else None

    def _render_alone(self, plain: Message, tools: Tools) -> str:
        """Return the answer as it is printed after a first question, without the text it shares with the prompt."""
        if "tool_calls" not in plain:
            tools = None
        finished = self.capabilities.render([USER_TURN, plain], tools)
        header = self._find_header(tools) if tools else self._header
        return finished[len(_shared_start(header, finished)) :]

    def _find_header(self, tools: Tools) -> str:
        """Return the text that comes before the answer to a first question."""
        answered = self.capabilities.render([USER_TURN, ASSISTANT_TURN], tools)
        header = _shared_start(self.capabilities.render(PROBE_HISTORY, tools, prompt=True), answered)
        return header if QUESTION in header else answered.rpartition(ANSWER)[0]

    def _end_turn(self, text: str, plain: Message, is_cut: bool) -> str:
        """Return the text up to the end of turn that the model generates. An answer that was cut off gets none."""
        calls = plain.get("tool_calls")
        ending = self.call_ending if calls else self.ending
        answer_start = max(0, text.find(calls[-1]["function"]["name"] if calls else plain["content"].strip()))
        marker_start = text.find(ending.marker, answer_start)
        end = ending.generated
        if not calls and text.endswith(ending.tail):
            text = text.removesuffix(ending.tail)
        elif marker_start >= 0:
            text = text[:marker_start]
            end = ending.marker
        return text if is_cut else text + end

    def _closes_reasoning(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.tags.closer)

    def _escape(self, text: str) -> str:
        """Return the text with a sentinel inside everything that looks like a turn's marker or a reasoning tag."""
        text = self._any_marker.sub(lambda found: found[0][0] + TOKEN_BREAK + found[0][1:], text)
        return self.tags.any_tag.sub(lambda found: found[0][0] + TAG_ESCAPE + found[0][1:], text)


def _shared_start(first: str, second: str) -> str:
    """Return the common prefix of two texts, without the start of a tag in which they differ."""
    if second.startswith(first):
        return first
    return re.sub(r"[<\[][^<>\[\]\s]*\Z", "", commonprefix([first, second]))  # noqa: RUF071 (these are not paths)
