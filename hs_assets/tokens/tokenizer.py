"""Turn a conversation into samples in which each answer is trained once, after the prompt it is served with."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from hs_assets.conversations.conversation import (
    SERVED,
    Conversation,
    InvalidRow,
    Message,
    has_answer,
    template_options_of,
)
from hs_assets.store.specs import TokenSpec
from hs_assets.target.pin import Target
from hs_assets.tokens.capabilities import TemplateCapabilities, Tools
from hs_assets.tokens.encoder import Encoder
from hs_assets.tokens.template import ChatTemplate
from hs_assets.utils.errors import UserError, first_line

MAX_ROW_TOKENS = 1 << 22  # over all of a conversation's samples, each of which may repeat its history
TOO_LONG = "prompt over tokens.max_length"
NO_ANSWER = "no answer"
CACHED_TEMPLATES = 32  # each set of options that rows give has a template of its own
COMPARED_CHARACTERS = 24  # of a text, to tell whether logged token ids spell it


@dataclass
class TokenizedSample:
    input_ids: list[int]
    loss_mask: list[int]
    truncated: bool = False

    def is_start_of(self, prompt_ids: list[int]) -> bool:
        return prompt_ids[: len(self.input_ids)] == self.input_ids

    def extend(self, prompt_ids: list[int], answer_ids: list[int]) -> None:
        """Append the rest of a prompt that starts with this sample, and then its answer, which is trained."""
        new_prompt_ids = prompt_ids[len(self.input_ids) :]
        self.input_ids += new_prompt_ids + answer_ids
        self.loss_mask += [0] * len(new_prompt_ids) + [1] * len(answer_ids)


class ChatTokenizer:
    """Tokenizes conversations with the target's tokenizer and chat template.

    `stop_ids` are the end-of-sequence tokens in the target's generation config.
    """

    def __init__(self, tokenizer: Any, spec: TokenSpec, stop_ids: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        self._max_length = spec.max_length
        self._tokenization = spec.tokenization
        self._vocab_size = max(tokenizer.get_vocab().values()) + 1
        known_stops = {token for token in (*stop_ids, tokenizer.eos_token_id) if token in range(self._vocab_size)}
        self._template = _load_template(tokenizer, spec, known_stops)
        self._row_variables = _variables_of(spec, tokenizer) - _reserved_names(tokenizer)
        self._recipe_options = spec.template_options
        self._template_with = lru_cache(CACHED_TEMPLATES)(
            lambda options: _probe_template(tokenizer, spec, json.loads(options), known_stops)
        )
        self._encoder = Encoder(tokenizer, self._template.markers)
        self._turn_end = self._encoder.encode_mid_text(self._template.ending.marker)
        self._call_end = self._encoder.encode_mid_text(self._template.call_ending.marker)
        single_token_ends = [end[0] for end in (self._turn_end, self._call_end) if len(end) == 1]
        self.stop_ids: list[int] = sorted(known_stops.union(single_token_ends))
        self.reasoning_tags = self._template.tags

    @classmethod
    def load(cls, target: Target, spec: TokenSpec) -> "ChatTokenizer":
        """Return the chat tokenizer of a target, from its pinned files."""
        from transformers import AutoTokenizer

        # Where vLLM has installed mistral-common, transformers would take its tokenizer, which has no template.
        tokenizer = target.load(AutoTokenizer, mistral_format=False)
        may_split_wrongly = getattr(getattr(tokenizer, "backend_tokenizer", None), "fix_mistral_regex", None) is False
        if may_split_wrongly and target.file("tekken.json"):
            tokenizer = target.load(AutoTokenizer, fix_mistral_regex=True)  # to split text as tekken.json does
        if not tokenizer.chat_template:  # a vision-language checkpoint may keep it with its processor
            tokenizer.chat_template = _read_setting(target, "chat_template.json", "chat_template")
        stop_ids = _read_setting(target, "generation_config.json", "eos_token_id")
        if not isinstance(stop_ids, list):
            stop_ids = [] if stop_ids is None else [stop_ids]
        return cls(tokenizer, spec, stop_ids)

    def prompt_ids(self, history: list[Message], tools: Tools = None) -> list[int]:
        """Return the tokens that ask the model for its next answer. Raises InvalidRow if the template refuses."""
        capabilities = self._template_for(history).capabilities
        return self._encoder.encode_prompt(capabilities.render(capabilities.adapt(history), tools, prompt=True))

    def samples(self, conversation: Conversation) -> list[TokenizedSample]:
        """Return the training samples of a conversation.

        Answers share a sample for as long as each prompt continues the answer before it. Where the template rewrites
        the history, a new sample starts. Raises InvalidRow if the template refuses the conversation, or if no answer
        starts within the length limit.
        """
        if conversation.input_ids is not None:
            return [self._pretokenized_sample(conversation.input_ids, conversation.loss_mask)]
        template = self._template_for(conversation.messages)
        messages, is_truncated = self._messages_to_render(conversation.messages, template)
        turns = _trained_turns(messages)
        samples: list[TokenizedSample] = []
        prompt_tokens = 0
        exchanges = self._exchanges(messages, turns, conversation.tools, template)
        for turn, (prompt_ids, completion) in zip(turns, exchanges, strict=True):
            room = self._max_length - len(prompt_ids)
            if room <= 0 or prompt_tokens > MAX_ROW_TOKENS:
                is_truncated = True
                break
            answer_ids = self._answer_ids(messages[turn], completion, room)
            if not answer_ids:
                continue
            if not samples or not samples[-1].is_start_of(prompt_ids):
                samples.append(TokenizedSample([], []))
                prompt_tokens += len(prompt_ids)
            samples[-1].extend(prompt_ids, answer_ids[:room])
            samples[-1].truncated = len(answer_ids) > room
        if not samples:
            raise InvalidRow(TOO_LONG if is_truncated else NO_ANSWER)
        samples[-1].truncated |= is_truncated
        return samples

    def _template_for(self, messages: list[Message]) -> ChatTemplate:
        """Return the template with the row's options over the recipe's. As a server does, it ignores unknown ones."""
        given = template_options_of(messages)
        options = self._recipe_options | {name: given[name] for name in given.keys() & self._row_variables}
        if options == self._recipe_options:
            return self._template
        return self._template_with(json.dumps(options, sort_keys=True))

    def _exchanges(
        self, messages: list[Message], turns: list[int], tools: Tools, template: ChatTemplate
    ) -> Iterator[tuple[list[int], list[str]]]:
        """Yield the ids of each turn's prompt, and the text that the model wrote after it unless the turn has ids."""
        if _has_served_prompts(messages, turns):
            for turn in turns:
                self._check_vocabulary(messages[turn]["prompt_token_ids"])
                yield messages[turn]["prompt_token_ids"], []
            return
        for turn, (prompt, context) in zip(turns, template.prompts(messages, turns, tools), strict=True):
            answer = messages[turn]
            prompt_ids = self._encoder.encode_prompt(prompt, self._max_length)
            is_needed = len(prompt_ids) < self._max_length and not answer.get("token_ids")
            completion = template.completion(context, answer) if is_needed else []
            if completion and (prefill := _prefilled(completion[0], answer)):
                prompt_ids = self._encoder.encode_prompt(prompt + prefill, self._max_length)
                completion[0] = completion[0].removeprefix(prefill)
            yield prompt_ids, completion

    def _messages_to_render(self, messages: list[Message], template: ChatTemplate) -> tuple[list[Message], bool]:
        """Return the messages up to the last answer that may fit, adapted to the template, and whether any was cut."""
        messages = [self._without_foreign_ids(message, messages) for message in messages]
        turns = _trained_turns(messages)
        if not turns:
            raise InvalidRow(NO_ANSWER)
        fitting = [turn for turn in turns if turn <= self._max_length]  # each earlier turn takes at least one token
        if not fitting:
            raise InvalidRow(TOO_LONG)
        last = fitting[-1]
        adapt = template.capabilities.adapt
        if _has_served_prompts(messages, fitting):
            adapted = messages[: last + 1]
        elif messages[last].get("token_ids"):  # it is never rendered, so the template need not be able to show it
            adapted = [*adapt(messages[:last]), messages[last]]
        else:
            adapted = adapt(messages[: last + 1])
        return adapted, len(fitting) < len(turns)

    def _without_foreign_ids(self, message: Message, messages: list[Message]) -> Message:
        """Return the message without token ids that another tokenizer or template gave, so that its text is used."""
        owner = message.get("tokenizer", self._tokenization)
        if owner == self._tokenization or (owner == SERVED and self._spells_its_text(message, messages)):
            return message
        return {key: value for key, value in message.items() if key not in ("token_ids", "prompt_token_ids")}

    def _spells_its_text(self, answer: Message, messages: list[Message]) -> bool:
        """Return whether the ids that a log gives for an answer and its prompt are this tokenizer's."""
        written = answer["content"].removeprefix(answer.get("prefill", "")).strip()
        written = written or next((call["function"]["name"] for call in answer.get("tool_calls", ())), "")
        if not self._spells(answer.get("token_ids", []), written or answer.get("reasoning_content", "")):
            return False
        if "prompt_token_ids" not in answer:
            return "prefill" not in answer  # the ids would lack it
        question = next(message["content"] for message in messages if message["role"] == "user")
        return self._spells(answer["prompt_token_ids"], question)

    def _spells(self, ids: list[int], text: str) -> bool:
        """Return whether the ids hold the start of the text, apart from white space."""
        if not ids or max(ids) >= self._vocab_size:
            return False
        start = "".join(text.split())[:COMPARED_CHARACTERS]
        return start in "".join(self.tokenizer.decode(ids).split())

    def _answer_ids(self, answer: Message, completion: list[str], room: int) -> list[int]:
        if answer.get("token_ids"):
            return self._generated_ids(answer)
        return self._encoder.encode_continuation(completion, room)

    def _generated_ids(self, answer: Message) -> list[int]:
        """Return the tokens that the target generated, with exactly one end of turn unless the answer was cut off."""
        ids = answer["token_ids"]
        self._check_vocabulary(ids)
        length = len(ids)
        while length and ids[length - 1] in self.stop_ids:
            length -= 1
        if answer.get("cut"):
            return ids[:length]
        if length < len(ids):
            return ids[: length + 1]
        return ids + (self._call_end if answer.get("tool_calls") else self._turn_end)

    def _pretokenized_sample(self, ids: list[int], mask: list[int] | None) -> TokenizedSample:
        limit = self._max_length
        if mask is None:
            mask = [1] * len(ids)
        if not any(mask[:limit]):
            raise InvalidRow(TOO_LONG if any(mask) else NO_ANSWER)
        self._check_vocabulary(ids)
        return TokenizedSample(ids[:limit], mask[:limit], truncated=len(ids) > limit)

    def _check_vocabulary(self, ids: list[int]) -> None:
        if not 0 <= min(ids) <= max(ids) < self._vocab_size:
            raise InvalidRow("token id outside the vocabulary", f"it has {self._vocab_size} tokens")


def _load_template(tokenizer: Any, spec: TokenSpec, stop_ids: set[int]) -> ChatTemplate:
    """Return the recipe's chat template or else the target's, or raise UserError if it cannot be used."""
    if not (spec.chat_template or tokenizer.chat_template):
        raise UserError(
            f"{tokenizer.name_or_path} has no chat template. Use its instruction-tuned version, "
            "or name a Jinja file in target.chat_template."
        )
    _refuse_unknown_options(spec, tokenizer)
    try:
        return _probe_template(tokenizer, spec, spec.template_options, stop_ids)
    except InvalidRow as problem:
        raise UserError(
            f"The chat template of {tokenizer.name_or_path} fails on a plain exchange: {problem.detail}. "
            "Fix target.chat_template or target.template_options."
        ) from None


def _probe_template(tokenizer: Any, spec: TokenSpec, options: dict[str, Any], stop_ids: set[int]) -> ChatTemplate:
    """Return the chat template with these options, or raise InvalidRow if it fails on a plain exchange."""
    capabilities = TemplateCapabilities(tokenizer, spec.chat_template, options, spec.today)
    source = str(spec.chat_template or tokenizer.chat_template)
    return ChatTemplate(capabilities, source, tokenizer, tokenizer.convert_ids_to_tokens(list(stop_ids)))


def _variables_of(spec: TokenSpec, tokenizer: Any) -> set[str]:
    """Return the words of the template, among which are all the variables that it reads."""
    source = spec.chat_template or tokenizer.chat_template
    text = " ".join(source.values()) if isinstance(source, dict) else source  # there may be a second one for tools
    return set(re.findall(r"\w+", text))


def _reserved_names(tokenizer: Any) -> set[str]:
    """Return the names that a row may not set. Through one of them it could bring a template of its own."""
    parameters = inspect.signature(tokenizer.apply_chat_template).parameters
    return {*parameters, *tokenizer.special_tokens_map, "self", "messages", "strftime_now", "raise_exception"}


def _has_served_prompts(messages: list[Message], turns: list[int]) -> bool:
    return all("prompt_token_ids" in messages[turn] for turn in turns)


def _prefilled(completion: str, answer: Message) -> str:
    """Return the start of a rendered answer that the request gave, and that the model therefore did not write."""
    prefill = answer.get("prefill", "").lstrip()
    start = completion.find(answer["content"].strip()[: len(prefill) + COMPARED_CHARACTERS]) if prefill else -1
    return completion[: start + len(prefill)] if start >= 0 else ""


def _refuse_unknown_options(spec: TokenSpec, tokenizer: Any) -> None:
    """Raise UserError for an option that the template never reads.

    transformers would ignore it, and the draft would learn a different mode from the one that was asked for.
    """
    words = {*_variables_of(spec, tokenizer), *inspect.signature(tokenizer.apply_chat_template).parameters}
    if unknown := spec.template_options.keys() - words:
        key = min(unknown)
        nearest = get_close_matches(key, sorted(words), n=1)
        fix = f"Did you mean '{nearest[0]}'? Otherwise remove it" if nearest else "Remove it"
        raise UserError(
            f"The chat template of {tokenizer.name_or_path} has no variable '{key}'. "
            f"{fix} from target.template_options."
        )


def _trained_turns(messages: list[Message]) -> list[int]:
    """Return the indices of the answers to train on. A greeting that comes before any user turn is only context."""
    turns = []
    user_has_spoken = False
    for turn, message in enumerate(messages):
        if message["role"] == "user":
            user_has_spoken = True
        if user_has_spoken and has_answer(message) and message.get("train", True):
            turns.append(turn)
    return turns


def _read_setting(target: Target, name: str, key: str) -> Any:
    """Return a key of one of the target's JSON files, or None if the file or the key is missing."""
    try:
        file = target.file(name)
        return json.loads(file.read_bytes()).get(key) if file else None
    except (ValueError, AttributeError) as error:
        raise UserError(f"{name} of {target.model} is damaged: {first_line(error)}. Download it again.") from None
