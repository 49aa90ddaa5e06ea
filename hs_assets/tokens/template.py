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
    QUESTION,
    RESULT,
    THOUGHT,
    TOOLS,
    VALUE,
    TemplateCapabilities,
    Tools,
    calling,
    said,
)
from hs_assets.tokens.end_of_turn import any_of, find_call_ending, find_ending
from hs_assets.tokens.reasoning import Tags

# Put into an answer before it is rendered, and taken out afterwards.
HIDE = "7c1e9a0bhide"  # inside a reasoning tag that is only text, so that the template does not cut there
SPELL = "7c1e9a0bspell"  # inside text that imitates a turn's marker, so that it does not become that token
MARK = "7c1e9a0bmark"  # at the end of the reasoning

ASKED = [said("user", QUESTION)]
LONG = 32  # messages


@dataclass(frozen=True)
class Context:
    """Where an answer is rendered."""

    history: list[Message]
    tools: Tools
    prompt: str


class Template:
    def __init__(self, dialect: TemplateCapabilities, source: str, tokenizer: Any, stops: Collection[str]) -> None:
        """`stops` are the tokens that the target's own files say end a turn."""
        self.dialect = dialect
        added, eos = [token for token in tokenizer.get_added_vocab() if token.strip()], tokenizer.eos_token or ""
        answered = [*ASKED, said("assistant", ANSWER)]
        last, longer = dialect.render(answered), dialect.attempt([*answered, *ASKED], prompt=True)
        tail, following = last.rpartition(ANSWER)[2], longer.rpartition(ANSWER)[2].partition(QUESTION)[0]
        self.ending = self.call_ending = find_ending(tail, following, added, stops, eos)
        called = [*ASKED, calling(VALUE)]
        if VALUE in (call := dialect.attempt(called, TOOLS)):
            after = dialect.attempt([*called, said("tool", RESULT)], TOOLS).rpartition(VALUE)[2].partition(RESULT)[0]
            self.call_ending = find_call_ending(call.rpartition(VALUE)[2], after, added, stops, self.ending)

        prompt = dialect.render(ASKED, prompt=True)
        self.tags = tags = Tags(source, prompt)
        self._reasons = dialect.shows_reasoning or tags.known
        inline = dialect.attempt([*ASKED, said("assistant", f"{tags.opener}{THOUGHT}{tags.closer}{ANSWER}")])
        # Its prompt asks for reasoning, or it expects reasoning that it then leaves out.
        self._thinks = (tags.opener in prompt or (ANSWER in inline and THOUGHT not in inline)) and not self._closed(
            prompt
        )
        self._header = self._find_header(None)

        ends = {*stops, self.ending.marker, self.call_ending.marker}
        frame = f"{last} {longer} {tokenizer.bos_token}"
        own = (token for token in added if token in frame and not tags.either.fullmatch(token))
        self.markers = {*own, *ends.intersection(added)}  # the tokens from which turns are built
        self._imitation = any_of(marker for marker in self.markers if len(marker) > 1)

    def prompts(self, messages: list[Message], turns: list[int], tools: Tools) -> Iterator[tuple[str, Context]]:
        """The prompt of each of these turns, and a context in which to render its answer.

        Rendering every history takes quadratic time. So in a long conversation a prompt is the last one plus what
        the newest exchange adds to the first, wherever the real rendering of the whole bears that out.
        """
        whole = self.dialect.attempt(messages[: turns[-1]], tools, prompt=True) if turns[-1] > LONG else ""
        first = prompt = ""
        for number, turn in enumerate(turns):
            if whole and number:
                history = messages[: turns[0]] + messages[turns[number - 1] : turn]
                short = self.dialect.attempt(history, tools, prompt=True)
                if short.startswith(first) and whole.startswith(longer := prompt + short[len(first) :]):
                    prompt = longer
                    yield prompt, Context(history, tools, short)
                    continue
            prompt = self.dialect.render(messages[:turn], tools, prompt=True)
            first = first or prompt
            yield prompt, Context(messages[:turn], tools, prompt)

    def completion(self, context: Context, answer: Message) -> list[str]:
        """What the model generates after the prompt, through its end-of-turn token, in pieces to be encoded apart."""
        content, cut, calls = answer["content"], bool(answer.get("cut")), answer.get("tool_calls")
        reasoning, gap = answer.get("reasoning_content") or "", None
        if self._reasons and (inline := self.tags.split(content, cut)):
            thought, gap, content = inline
            if self.dialect.shows_reasoning:  # it has a layout of its own
                thought = thought.strip("\n")
            if not reasoning or thought.strip() not in reasoning:
                reasoning = f"{reasoning}\n{thought}" if reasoning else thought
        reasoning, plain = self._guarded(reasoning), said("assistant", self._guarded(content))
        if calls:
            plain["tool_calls"] = json.loads(self._guarded(json.dumps(calls, ensure_ascii=False)))
        if reasoning.strip() or (gap is not None and not self.dialect.shows_reasoning):
            reasoning = reasoning.rstrip() + MARK + reasoning[len(reasoning.rstrip()) :]
        else:
            reasoning = ""
        text = self._turn(context, plain, reasoning, gap)

        thought, marked, text = text.rpartition(MARK)
        text = "" if cut and marked and not (content or calls) else self._ended(text, plain, cut)
        return (thought + text).replace(HIDE, "").split(SPELL)

    def _turn(self, context: Context, plain: Message, reasoning: str, gap: str | None) -> str:
        """The answer and all that the template prints after it. `gap` follows reasoning that was in the text."""
        shown, tags, inline = self.dialect.shows_reasoning, self.tags, gap is not None
        if reasoning and shown and MARK in (text := self._after(context, plain, reasoning) or ""):
            return text
        body = self._after(context, plain)
        if body is None and not reasoning and shown and MARK in (text := self._after(context, plain, MARK) or ""):
            return text.replace(MARK, "")  # the prompt opens a block, which the template closes only around reasoning
        if body is not None and not reasoning:
            return body
        if body is None:  # the template changes the prompt once it has an answer
            if shown and context.history is not ASKED:
                first = Context(ASKED, context.tools, self.dialect.render(ASKED, context.tools, prompt=True))
                if context.prompt.endswith(first.prompt[-len(tags.closer) :]):
                    return self._turn(first, plain, reasoning, gap)
            body = self._alone(plain, context.tools)
        if empty := tags.empty_block.match(body):
            gap, body = empty[0].partition(tags.closer)[2] if gap is None else gap, body[empty.end() :]
        ending = context.prompt.rstrip()
        if ending.endswith(tags.opener):
            opening, pad = "", context.prompt[len(ending) :]
        elif reasoning and not self._closed(context.prompt) and (self._thinks or empty or (inline and not shown)):
            opening, pad = tags.opener, "" if empty else "\n"
        else:  # when served, the model does not reason here
            return body
        if not inline:  # else it keeps its own layout
            reasoning = (pad if opening else "") + reasoning.strip() + pad
        elif not opening:
            reasoning = reasoning.removeprefix(pad)
        return opening + reasoning + tags.closer + (pad * 2 if gap is None else gap) + body

    def _after(self, context: Context, plain: Message, reasoning: str = "") -> str | None:
        answer = plain | {"reasoning_content": reasoning} if reasoning else plain
        finished = self.dialect.render([*context.history, answer], context.tools)
        return finished[len(context.prompt) :] if finished.startswith(context.prompt) else None

    def _alone(self, plain: Message, tools: Tools) -> str:
        """The answer as it is printed after a first question, without the header that it shares with the prompt."""
        tools = tools if "tool_calls" in plain else None
        finished = self.dialect.render([*ASKED, plain], tools)
        return finished[len(_shared_start(self._find_header(tools) if tools else self._header, finished)) :]

    def _find_header(self, tools: Tools) -> str:
        answered = self.dialect.render([*ASKED, said("assistant", ANSWER)], tools)
        header = _shared_start(self.dialect.render(ASKED, tools, prompt=True), answered)
        return header if QUESTION in header else answered.rpartition(ANSWER)[0]

    def _ended(self, text: str, plain: Message, cut: bool) -> str:
        calls = plain.get("tool_calls")
        ending = self.call_ending if calls else self.ending
        start = max(0, text.find(calls[-1]["function"]["name"] if calls else plain["content"].strip()))
        if not calls and text.endswith(ending.tail):
            text, end = text.removesuffix(ending.tail), ending.generated
        elif (place := text.find(ending.marker, start)) >= 0:
            text, end = text[:place], ending.marker
        else:
            end = ending.generated
        return text if cut else text + end

    def _closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.tags.closer)

    def _guarded(self, text: str) -> str:
        text = self._imitation.sub(lambda found: found[0][0] + SPELL + found[0][1:], text)
        return self.tags.either.sub(lambda found: found[0][0] + HIDE + found[0][1:], text)


def _shared_start(first: str, second: str) -> str:
    """What both start with, short of a tag in which they part."""
    if second.startswith(first):
        return first
    return re.sub(r"[<\[][^<>\[\]\s]*\Z", "", commonprefix([first, second]))  # noqa: RUF071 (these are not paths)
