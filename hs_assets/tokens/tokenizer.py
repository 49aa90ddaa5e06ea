"""Turn a conversation into samples in which each answer is trained once, after the prompt it is served with."""

import inspect
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from hs_assets.conversations.conversation import Conversation, InvalidRow, Message
from hs_assets.conversations.formats.detect import has_answer
from hs_assets.store.specs import TokenSpec
from hs_assets.target.pin import Target
from hs_assets.tokens.capabilities import TemplateCapabilities, Tools
from hs_assets.tokens.encoder import Encoder
from hs_assets.tokens.template import Template
from hs_assets.utils.errors import UserError, first_line

MAX_ROW_TOKENS = 1 << 22  # over all of a conversation's samples, each of which may repeat its history
TOO_LONG = "prompt over tokens.max_length"


@dataclass
class TokenizedSample:
    input_ids: list[int]
    loss_mask: list[int]
    truncated: bool = False


class ChatTokenizer:
    def __init__(self, tokenizer: Any, spec: TokenSpec, stop_ids: Iterable[int] = ()) -> None:
        """`stop_ids` are those of the target's generation config."""
        self.tokenizer = tokenizer
        self._max_length, self._tokenization = spec.max_length, spec.tokenization
        self._vocabulary = max(tokenizer.get_vocab().values()) + 1
        if not (source := spec.chat_template or tokenizer.chat_template):
            raise UserError(
                f"{tokenizer.name_or_path} has no chat template. Use its instruction-tuned twin, "
                "or name a Jinja file in target.chat_template."
            )
        _refuse_unread(spec.template_options, source, tokenizer)
        known = {token for token in (*stop_ids, tokenizer.eos_token_id) if token in range(self._vocabulary)}
        try:
            dialect = TemplateCapabilities(tokenizer, spec.chat_template, spec.template_options, spec.today)
            self._template = Template(dialect, str(source), tokenizer, tokenizer.convert_ids_to_tokens(list(known)))
        except InvalidRow as problem:
            raise UserError(
                f"The chat template of {tokenizer.name_or_path} fails on a plain exchange: {problem.detail}. "
                "Mend target.chat_template or target.template_options."
            ) from None
        self.reasoning_tags = self._template.tags
        self._encoder = Encoder(tokenizer, self._template.markers)
        self._ends = [self._encoder.alone(end.marker) for end in (self._template.ending, self._template.call_ending)]
        self.stop_ids: list[int] = sorted(known.union(*(end for end in self._ends if len(end) == 1)))

    @classmethod
    def load(cls, target: Target, spec: TokenSpec) -> "ChatTokenizer":
        from transformers import AutoTokenizer

        # Where vLLM has installed mistral-common, transformers would take its tokenizer, which has no template.
        tokenizer = target.load(AutoTokenizer, mistral_format=False)
        suspect = getattr(getattr(tokenizer, "backend_tokenizer", None), "fix_mistral_regex", None) is False
        if suspect and target.file("tekken.json"):
            tokenizer = target.load(AutoTokenizer, fix_mistral_regex=True)  # to split text as tekken.json does
        if not tokenizer.chat_template:  # a vision-language checkpoint may keep it with its processor
            tokenizer.chat_template = _setting(target, "chat_template.json", "chat_template")
        stops = _setting(target, "generation_config.json", "eos_token_id")
        return cls(tokenizer, spec, stops if isinstance(stops, list) else [stops] * (stops is not None))

    def prompt_ids(self, history: list[Message], tools: Tools = None) -> list[int]:
        """What the model is fed when it is asked for the next answer. Raises Unusable if the template refuses."""
        dialect = self._template.dialect
        return self._encoder.prompt(dialect.render(dialect.fit(history), tools, prompt=True))

    def samples(self, conversation: Conversation) -> list[TokenizedSample]:
        """One sample for as long as each prompt continues the last answer, and a new one where it does not.

        Raises Unusable if the template refuses the conversation, or no answer starts within the length.
        """
        if conversation.input_ids is not None:
            return [self._as_given(conversation.input_ids, conversation.loss_mask)]
        messages, beyond = list(map(self._without_foreign_ids, conversation.messages)), False
        if not (turns := _trained_turns(messages)):
            raise InvalidRow("no answer")
        if turns[-1] > self._max_length:  # a turn takes at least one token
            turns, beyond = [turn for turn in turns if turn <= self._max_length], True
            if not turns:
                raise InvalidRow(TOO_LONG)
        last = messages[turns[-1]]
        messages = self._template.dialect.fit(messages[: turns[-1] + (not last.get("token_ids"))])
        if last.get("token_ids"):  # no template is asked to show it
            messages = [*messages, last]
        turns = _trained_turns(messages)

        samples: list[TokenizedSample] = []
        spent = 0
        prompts = self._template.prompts(messages, turns, conversation.tools)
        for turn, (prompt, context) in zip(turns, prompts, strict=True):
            prompt_ids = self._encoder.prompt(prompt, self._max_length)
            room = self._max_length - len(prompt_ids)
            if room <= 0 or spent > MAX_ROW_TOKENS:
                beyond = True
                break
            if messages[turn].get("token_ids"):
                answer_ids = self._as_generated(messages[turn])
            else:
                answer_ids = self._encoder.continuation(self._template.completion(context, messages[turn]), room)
            if not answer_ids:
                continue
            if not samples or prompt_ids[: len(samples[-1].input_ids)] != samples[-1].input_ids:
                samples.append(TokenizedSample([], []))
                spent += len(prompt_ids)
            sample = samples[-1]
            sample.loss_mask += [0] * (len(prompt_ids) - len(sample.input_ids)) + [1] * min(room, len(answer_ids))
            sample.input_ids += prompt_ids[len(sample.input_ids) :] + answer_ids[:room]
            sample.truncated = len(answer_ids) > room
        if not samples:
            raise InvalidRow(TOO_LONG if beyond else "no answer")
        samples[-1].truncated |= beyond
        return samples

    def _without_foreign_ids(self, message: Message) -> Message:
        """Return the message without token ids that another tokenizer or template gave, so that its text is used."""
        if message.get("tokenizer", self._tokenization) == self._tokenization:
            return message
        return {key: value for key, value in message.items() if key != "token_ids"}

    def _as_generated(self, answer: Message) -> list[int]:
        """The target's own tokens, with one end of turn unless it was cut off."""
        ids = self._in_vocabulary(answer["token_ids"])
        size = len(ids)
        while size and ids[size - 1] in self.stop_ids:
            size -= 1
        end = ids[size : size + 1] or self._ends[bool(answer.get("tool_calls"))]
        return ids[:size] + ([] if answer.get("cut") else end)

    def _as_given(self, ids: list[int], mask: list[int] | None) -> TokenizedSample:
        limit, mask = self._max_length, [1] * len(ids) if mask is None else mask
        if not any(mask[:limit]):
            raise InvalidRow(TOO_LONG if any(mask) else "no answer")
        return TokenizedSample(self._in_vocabulary(ids)[:limit], mask[:limit], len(ids) > limit)

    def _in_vocabulary(self, ids: list[int]) -> list[int]:
        if not 0 <= min(ids) <= max(ids) < self._vocabulary:
            raise InvalidRow("token id outside the vocabulary", f"it has {self._vocabulary} tokens")
        return ids


def _refuse_unread(options: dict[str, Any], source: str | dict[str, str], tokenizer: Any) -> None:
    """transformers would ignore it, and the draft would learn another mode than the one that was asked for."""
    text = " ".join(source.values()) if isinstance(source, dict) else source  # it may have one for tools
    words = {*re.findall(r"\w+", text), *inspect.signature(tokenizer.apply_chat_template).parameters}
    if unread := options.keys() - words:
        key = min(unread)
        nearest = get_close_matches(key, sorted(words), n=1)
        mend = f"Did you mean '{nearest[0]}'? Otherwise remove it" if nearest else "Remove it"
        raise UserError(
            f"The chat template of {tokenizer.name_or_path} has no variable '{key}'. "
            f"{mend} from target.template_options."
        )


def _trained_turns(messages: list[Message]) -> list[int]:
    """The answers. A greeting that comes before any user turn is only context."""
    turns, asked = [], False
    for turn, message in enumerate(messages):
        asked = asked or message["role"] == "user"
        if asked and has_answer(message) and message.get("train", True):
            turns.append(turn)
    return turns


def _setting(target: Target, name: str, key: str) -> Any:
    try:
        return json.loads(file.read_bytes()).get(key) if (file := target.file(name)) else None
    except (ValueError, AttributeError) as error:
        raise UserError(f"{name} of {target.model} is damaged: {first_line(error)}. Download it again.") from None
