"""Turn a conversation into samples in which each answer is trained once, after the prompt it is served with."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from typing import Any

from pydantic import BaseModel

from hs_assets.conversations.conversation import Conversation, Message, Unusable
from hs_assets.conversations.shapes import has_answer
from hs_assets.errors import UserError
from hs_assets.store.fingerprints import fingerprint
from hs_assets.target.pin import Target
from hs_assets.tokens.template import Template, Tools


class TokenSpec(BaseModel):
    """Everything that decides a conversation's tokens."""

    format: int = 1
    tokenizer: str
    chat_template: str | None  # the text, where the recipe replaces the target's
    template_options: dict[str, Any]
    today: date
    max_length: int
    answers: str | None = None  # their fingerprint, where the target wrote them

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.model_dump(mode="json"))


@dataclass
class Sample:
    input_ids: list[int]
    loss_mask: list[int]
    truncated: bool = False


class Sampler:
    def __init__(self, tokenizer: Any, spec: TokenSpec, stop_ids: Iterable[int] = ()) -> None:
        if not (spec.chat_template or tokenizer.chat_template):
            raise UserError(
                f"{tokenizer.name_or_path} has no chat template. Use its instruction-tuned twin, "
                "or name a Jinja file in target.chat_template."
            )
        self.tokenizer = tokenizer
        self._max_length = spec.max_length
        self._template = Template(tokenizer, spec.chat_template, spec.template_options, spec.today)
        self._anchor = tokenizer.eos_token or ""
        self._vocabulary = max(tokenizer.get_vocab().values()) + 1
        self._end_ids = self._encode_after("", [], self._template.end)
        ends = {*stop_ids, *self._end_ids[-1:], tokenizer.eos_token_id}
        self.stop_ids: list[int] = sorted(ends - {None})  # each of them ends a turn

    @classmethod
    def load(cls, target: Target, spec: TokenSpec) -> "Sampler":
        from transformers import AutoTokenizer

        file = target.file("generation_config.json")
        stops = (json.loads(file.read_bytes()).get("eos_token_id") if file else None) or []
        return cls(target.load(AutoTokenizer), spec, stops if isinstance(stops, list) else [stops])

    def prompt_ids(self, history: list[Message], tools: Tools = None) -> list[int]:
        """What the model is fed when it is asked for the next answer. Raises Unusable if the template refuses."""
        return self._encode(self._template.prompt(history, tools))

    def samples(self, conversation: Conversation) -> list[Sample]:
        """One sample for as long as each prompt continues the last answer, and a new one where it does not.

        Raises Unusable if the template refuses the conversation, or no answer starts within the length.
        """
        if conversation.input_ids is not None:
            return [self._as_given(conversation.input_ids, conversation.loss_mask)]
        samples: list[Sample] = []
        messages, tools = conversation.messages, conversation.tools
        opening = next(turn for turn, message in enumerate(messages) if message["role"] == "user")
        for turn, answer in enumerate(messages):
            if turn < opening or not (has_answer(answer) or answer.get("token_ids")) or not answer.get("train", True):
                continue
            prompt = self._template.prompt(messages[:turn], tools)
            prompt_ids = self._encode(prompt)
            room = self._max_length - len(prompt_ids)
            if room <= 0:
                if not samples:
                    raise Unusable("prompt over tokens.max_length", f"{len(prompt_ids)} tokens")
                samples[-1].truncated = True
                break
            if answer_ids := list(answer.get("token_ids") or []):  # the target's own, where it wrote the answer
                if not answer.get("cut") and answer_ids[-1] not in self.stop_ids:
                    answer_ids += self._end_ids
            else:
                completion = self._template.completion(prompt, messages[:turn], answer, tools)
                if answer.get("cut"):
                    completion = completion.removesuffix(self._template.end)
                answer_ids = self._encode_after(prompt, prompt_ids, completion)
            if not samples or prompt_ids[: len(samples[-1].input_ids)] != samples[-1].input_ids:
                samples.append(Sample([], []))
            sample = samples[-1]
            sample.loss_mask += [0] * (len(prompt_ids) - len(sample.input_ids)) + [1] * len(answer_ids[:room])
            sample.input_ids = prompt_ids + answer_ids[:room]
            sample.truncated = len(answer_ids) > room
        if not samples:
            raise Unusable("no answer")
        return samples

    def _as_given(self, ids: list[int], mask: list[int] | None) -> Sample:
        if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary:
            raise Unusable("token id outside the vocabulary", f"it has {self._vocabulary} tokens")
        limit, mask = self._max_length, [1] * len(ids) if mask is None else mask
        if not any(mask[:limit]):
            raise Unusable("prompt over tokens.max_length" if any(mask) else "no answer")
        return Sample(ids[:limit], mask[:limit], len(ids) > limit)

    def _encode_after(self, prompt: str, prompt_ids: list[int], completion: str) -> list[int]:
        joined = self._encode(prompt + completion)
        if joined[: len(prompt_ids)] == prompt_ids:
            return joined[len(prompt_ids) :]
        # A token would straddle the boundary, but the model cannot change its prompt. The special
        # token in front stops SentencePiece from adding the space with which it starts a text.
        return self._encode(self._anchor + completion)[len(self._encode(self._anchor)) :]

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)  # the template adds the BOS
