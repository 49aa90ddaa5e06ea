"""Turn a conversation into samples in which each answer is trained once, after the prompt it is served with."""

from dataclasses import dataclass
from datetime import date
from typing import Any

from pydantic import BaseModel

from hs_assets.conversations.conversation import Conversation, Unusable
from hs_assets.conversations.shapes import has_answer
from hs_assets.errors import UserError
from hs_assets.store.fingerprints import fingerprint
from hs_assets.target.pin import Target
from hs_assets.tokens.template import Template


class TokenSpec(BaseModel):
    """Everything that decides a conversation's tokens."""

    format: int = 1
    tokenizer: str
    chat_template: str | None  # the text, where the recipe replaces the target's
    template_options: dict[str, Any]
    today: date
    max_length: int

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.model_dump(mode="json"))


@dataclass
class Sample:
    input_ids: list[int]
    loss_mask: list[int]
    truncated: bool = False


class Sampler:
    def __init__(self, tokenizer: Any, spec: TokenSpec) -> None:
        if not (spec.chat_template or tokenizer.chat_template):
            raise UserError(
                f"{tokenizer.name_or_path} has no chat template. Use its instruction-tuned twin, "
                "or name a Jinja file in target.chat_template."
            )
        self.tokenizer = tokenizer
        self._max_length = spec.max_length
        self._template = Template(tokenizer, spec.chat_template, spec.template_options, spec.today)
        self._anchor = tokenizer.eos_token or ""

    @classmethod
    def load(cls, target: Target, spec: TokenSpec) -> "Sampler":
        from transformers import AutoTokenizer

        return cls(target.load(AutoTokenizer), spec)

    def samples(self, conversation: Conversation) -> list[Sample]:
        """One sample for as long as each prompt continues the last answer, and a new one where it does not.

        Raises Unusable if the template refuses the conversation, or no answer starts within the length.
        """
        samples: list[Sample] = []
        messages, tools = conversation.messages, conversation.tools
        opening = next(turn for turn, message in enumerate(messages) if message["role"] == "user")
        for turn, answer in enumerate(messages):
            if turn < opening or not has_answer(answer):
                continue
            prompt = self._template.prompt(messages[:turn], tools)
            prompt_ids = self._encode(prompt)
            room = self._max_length - len(prompt_ids)
            if room <= 0:
                if not samples:
                    raise Unusable("prompt over tokens.max_length", f"{len(prompt_ids)} tokens")
                samples[-1].truncated = True
                break
            answer_ids = answer.get("token_ids")  # the target's own, where it wrote the answer
            if not answer_ids:
                completion = self._template.completion(prompt, messages[:turn], answer, tools)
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

    def _encode_after(self, prompt: str, prompt_ids: list[int], completion: str) -> list[int]:
        joined = self._encode(prompt + completion)
        if joined[: len(prompt_ids)] == prompt_ids:
            return joined[len(prompt_ids) :]
        # A token would straddle the boundary, but the model cannot change its prompt. The special
        # token in front stops SentencePiece from adding the space with which it starts a text.
        return self._encode(self._anchor + completion)[len(self._encode(self._anchor)) :]

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)  # the template adds the BOS
