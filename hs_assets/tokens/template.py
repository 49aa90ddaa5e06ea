"""Ask a chat template what the model sees before an answer, and what it then generates.

Nothing is known here about any one template, and `{% generation %}` tags are not used: the
boundaries come from rendering a conversation with and without the answer.
"""

import re
from datetime import date
from os.path import commonprefix
from typing import Any

from hs_assets.conversations.conversation import Message, Unusable
from hs_assets.errors import UserError, first_line

Tools = list[dict[str, Any]] | None

ANSWER, QUESTION = "7c1e9a0banswer", "7c1e9a0bquestion"  # stand-ins that no template holds or changes
PRIVATE = ("token_ids", "cut", "train")  # keys of a message that are for the sampler alone
THINK, END_THINK = "<think>", "</think>"


class Template:
    def __init__(self, tokenizer: Any, text: str | None, options: dict[str, Any], today: date) -> None:
        self._tokenizer = tokenizer
        # A variable hides the global of the same name, so templates that print the date print `today`.
        self._options = {"chat_template": text, "strftime_now": today.strftime, **options}
        try:
            self._tail, self.end = self._find_end_of_turn()
        except Unusable as problem:
            raise UserError(
                f"The chat template of {tokenizer.name_or_path} fails on a plain exchange: {problem.detail}. "
                "Mend target.chat_template or target.template_options."
            ) from None

    def prompt(self, history: list[Message], tools: Tools) -> str:
        """What a server feeds the model when it asks for the next answer."""
        return self._render(history, tools, add_generation_prompt=True)

    def completion(self, prompt: str, history: list[Message], answer: Message, tools: Tools) -> str:
        """What the model generates after `prompt`, through its end-of-turn token and no further."""
        finished = self._render([*history, answer], tools)
        if finished.startswith(prompt):
            text = finished[len(prompt) :]
        else:  # the prompt opens a reasoning block, or holds a system text that the finished turn drops
            text = finished[self._answer_start(prompt, finished, history, tools) :]
        if prompt.rstrip().endswith(THINK) and END_THINK not in text:  # the template stripped the reasoning
            inline = answer["content"].rpartition(END_THINK)[0].removeprefix(THINK).lstrip()
            text = answer.get("reasoning_content", inline) + END_THINK + text
        if text.endswith(self._tail):
            return text.removesuffix(self._tail) + self.end
        return text.rstrip()  # a tool call, with an end marker of its own

    def _answer_start(self, prompt: str, finished: str, history: list[Message], tools: Tools) -> int:
        plain = self._render([*history, {"role": "assistant", "content": ANSWER}], tools)
        header = commonprefix([plain.rpartition(ANSWER)[0], finished])  # noqa: RUF071 (these are not paths)
        start = len(header)
        if start < plain.rfind(ANSWER):  # they part inside the header: step back out of a shared `<`
            start = len(re.sub(r"<[^<>]*$", "", header))
        if header.rstrip().endswith(END_THINK) and prompt.rstrip().endswith(THINK):
            start = header.rindex(END_THINK)
        return start

    def _find_end_of_turn(self) -> tuple[str, str]:
        """What the template prints after a last answer, and the part of that which the model generates."""
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": ANSWER}]
        _, found, tail = self._render(exchange, None).rpartition(ANSWER)
        if not found:
            raise Unusable("template error", "it leaves out the answer")
        following = tail
        if not tail.strip():  # the turn is closed only by the header of the next
            longer = self._render([*exchange, {"role": "user", "content": QUESTION}], None)
            following = longer.rpartition(ANSWER)[2].partition(QUESTION)[0]
        markers = [token for token in self._tokenizer.get_added_vocab() if token.strip() and token in following]
        if not markers:
            return tail, tail.rstrip()
        marker = min(markers, key=lambda token: (following.index(token), -len(token)))
        return tail, following[: following.index(marker) + len(marker)]

    def _render(self, messages: list[Message], tools: Tools, **options: Any) -> str:
        messages = [{key: value for key, value in message.items() if key not in PRIVATE} for message in messages]
        try:
            return self._tokenizer.apply_chat_template(messages, tools, tokenize=False, **self._options, **options)
        except Exception as error:  # a template is a program: it may raise anything at a row it dislikes
            raise Unusable("template error", first_line(error)) from None
