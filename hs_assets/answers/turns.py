"""Rewrites one conversation: decides which turns the target generates, and makes a message of each reply."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

from hs_assets.conversations.conversation import Conversation, InvalidRow, Message
from hs_assets.engines.generation import GenerationRequest, Reply
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.specs import AnswerSpec
from hs_assets.tokens.tokenizer import ChatTokenizer

GENERATION_MARKS = ("token_ids", "prompt_token_ids", "tokenizer", "cut", "prefill")


@dataclass
class Rewritten:
    """A conversation with the target's answers."""

    messages: list[Message]
    tokens: int = 0  # how many were generated, if the engine reports them
    truncated: bool = False  # a later turn had no room left


Turns = Generator[GenerationRequest, Reply, Rewritten]


class Rewriter:
    """Replaces the answers of conversations with the target's, one turn after another."""

    def __init__(self, tokenizer: ChatTokenizer, spec: AnswerSpec, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._spec = spec
        self._max_length = max_length
        added = tokenizer.tokenizer.added_tokens_decoder
        self._special_ids = {number for number, token in added.items() if token.special}

    def rewrite(self, row: Conversation) -> Turns:
        """Yield a request for each answer in order, and expect its reply to be sent back. Raises InvalidRow."""
        if row.input_ids is not None:
            return Rewritten(row.messages)
        result = Rewritten([])
        has_content: list[bool] = []  # for each answer so far
        for turn, (message, generated) in enumerate(_turns(row.messages)):
            if not generated:
                result.messages.append(message)
                continue
            prompt = self._tokenizer.prompt_ids(result.messages, row.tools)
            if len(prompt) >= self._max_length:
                if not has_content:
                    raise InvalidRow("prompt over tokens.max_length", f"{len(prompt)} tokens")
                result.truncated = True
                break
            reply = yield self._request(row, turn, result.messages, prompt)
            ids = reply.token_ids or []
            answer = reply.message or self._parse(ids)
            has_content.append(bool(answer["content"].strip() or answer.get("tool_calls") or len(ids) > 1))
            result.tokens += len(ids)
            cut = reply.cut
            if message:
                # Recorded results answer the recorded call, so later turns see that call. The target's is trained on.
                if not ids and has_content[-1]:
                    ids, cut = self._tokenize(row, result.messages, _marked(answer, [], cut), len(prompt))
                answer = _recorded_call(message, trained=bool(ids))
            result.messages.append(_marked(answer, ids, cut))
        if not any(has_content):
            raise InvalidRow("empty answer from the target" if has_content else "no answer")
        return result

    def _request(self, row: Conversation, turn: int, history: list[Message], prompt: list[int]) -> GenerationRequest:
        spec = self._spec
        room = self._max_length - len(prompt)
        return GenerationRequest(
            prompt,
            min(room, spec.max_tokens or room),
            self._tokenizer.stop_ids,
            spec.temperature,
            spec.top_p,
            seed=int(fingerprint(spec.seed, row.key, turn), 16) % 2**31,
            row_id=row.id,
            history=list(history),
            tools=row.tools,
        )

    def _tokenize(
        self, row: Conversation, history: list[Message], answer: Message, prompt_length: int
    ) -> tuple[list[int], bool]:
        """Return the tokens of an answer that a server gave only as a message, and whether they are cut off."""
        sample = self._tokenizer.samples(replace(row, messages=[*history, answer]))[-1]
        return sample.input_ids[prompt_length:], bool(answer.get("cut") or sample.truncated)

    def _parse(self, ids: list[int]) -> Message:
        """Return generated tokens as the message that later prompts show, with reasoning where templates expect it."""
        decode = self._tokenizer.tokenizer.decode
        if ids[-1] in self._tokenizer.stop_ids:
            ids = ids[:-1]
        # Where markers are special tokens, as in channels, the answer is what follows the last of them.
        start = max((index + 1 for index, token in enumerate(ids) if token in self._special_ids), default=0)
        text = decode(ids[start:])
        opener, closer = self._tokenizer.reasoning_tags.closed_in(text)
        reasoning, closed, content = text.rpartition(closer)
        if not content.strip():
            return {"role": "assistant", "content": decode(ids, skip_special_tokens=True)}
        reasoning = (decode(ids[:start], skip_special_tokens=True) + reasoning).strip().removeprefix(opener).strip()
        message = {"role": "assistant", "content": content.lstrip("\n") if closed else content}
        if reasoning:
            message["reasoning_content"] = reasoning
        return message


def _marked(answer: Message, ids: list[int], cut: bool) -> Message:
    """Return a copy of the answer that records whether it was cut off, and its tokens."""
    marked = dict(answer)
    if cut:
        marked["cut"] = True
    if ids:
        marked["token_ids"] = ids
    return marked


def _recorded_call(message: Message, trained: bool) -> Message:
    """Return a recorded tool call without the marks of any earlier generation."""
    recorded = {key: value for key, value in message.items() if key not in GENERATION_MARKS}
    return recorded if trained else recorded | {"train": False}


def _turns(messages: list[Message]) -> Iterator[tuple[Message, bool]]:
    """Yield each turn, and whether the target generates it. A generated turn is empty, or a recorded tool call."""
    roles = [message["role"] for message in messages]
    first_prompt = roles.index("user")
    prompts_only = "assistant" not in roles[first_prompt:]
    for turn, (message, next_role) in enumerate(zip(messages, [*roles[1:], None], strict=True)):
        role = message["role"]
        if turn > first_prompt and role == "assistant" and message.get("train", True):
            replayed = next_role == "tool" or (next_role and message.get("tool_calls"))
            yield message if replayed else {}, True
            continue
        yield message, False
        if (role == "user" and prompts_only) or (role in ("user", "tool") and not next_role):
            yield {}, True
