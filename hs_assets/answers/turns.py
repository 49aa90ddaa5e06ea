"""Rewrite one conversation: which turns are asked for, and what each reply becomes."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

from hs_assets.conversations.conversation import Conversation, InvalidRow, Message
from hs_assets.engines.generation import GenerationRequest, Reply
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.specs import AnswerSpec
from hs_assets.tokens.tokenizer import ChatTokenizer

GENERATION_MARKS = ("token_ids", "tokenizer", "cut")


@dataclass
class Rewritten:
    messages: list[Message]
    tokens: int = 0  # generated, where the back end tells
    truncated: bool = False  # a later turn had no room left


class Rewriter:
    def __init__(self, sampler: ChatTokenizer, spec: AnswerSpec, context: int) -> None:
        self._sampler, self._spec, self._context = sampler, spec, context
        added = sampler.tokenizer.added_tokens_decoder
        self._special = {number for number, token in added.items() if token.special}

    def rewrite(self, row: Conversation) -> Generator[GenerationRequest, Reply, Rewritten]:
        """Yields a request for each answer in order, and is sent its reply. Raises Unusable."""
        if row.input_ids is not None:
            return Rewritten(row.messages)
        spec, done = self._spec, Rewritten([])
        said: list[bool] = []
        for turn, (message, asked) in enumerate(_turns(row.messages)):
            if not asked:
                done.messages.append(message)
                continue
            prompt = self._sampler.prompt_ids(done.messages, row.tools)
            if (room := self._context - len(prompt)) <= 0:
                if not said:
                    raise InvalidRow("prompt over tokens.max_length", f"{len(prompt)} tokens")
                done.truncated = True
                break
            reply = yield GenerationRequest(
                prompt,
                min(room, spec.max_tokens or room),
                self._sampler.stop_ids,
                spec.temperature,
                spec.top_p,
                seed=int(fingerprint(spec.seed, row.key, turn), 16) % 2**31,
                row_id=row.id,
                history=list(done.messages),
                tools=row.tools,
            )
            ids, answer = reply.token_ids, reply.message or self._read(reply.token_ids or [])
            marks: Message = {"cut": True} if reply.cut else {}
            said.append(bool(answer["content"].strip() or answer.get("tool_calls") or len(ids or ()) > 1))
            done.tokens += len(ids or ())
            if message:
                # Recorded results answer the recorded call, so later turns see that one. The target's is trained.
                if not ids and said[-1]:
                    so_far = replace(row, messages=[*done.messages, answer | marks])
                    sample = self._sampler.samples(so_far)[-1]
                    ids, marks = sample.input_ids[len(prompt) :], {"cut": True} if sample.truncated else marks
                recorded = {key: value for key, value in message.items() if key not in GENERATION_MARKS}
                answer = recorded if ids else recorded | {"train": False}
            done.messages.append(answer | marks | ({"token_ids": ids} if ids else {}))
        if not any(said):
            raise InvalidRow("empty answer from the target" if said else "no answer")
        return done

    def _read(self, ids: list[int]) -> Message:
        """Generated tokens as the message that later prompts show. Reasoning goes where templates look for it."""
        decode = self._sampler.tokenizer.decode
        ids = ids[:-1] if ids[-1] in self._sampler.stop_ids else ids
        start = max((place + 1 for place, token in enumerate(ids) if token in self._special), default=0)
        text = decode(ids[start:])
        opener, closer = self._sampler.reasoning_tags.closed_in(text)
        reasoning, closed, content = text.rpartition(closer)
        if not content.strip():
            return {"role": "assistant", "content": decode(ids, skip_special_tokens=True)}
        # Where markers are special tokens, as in channels, the answer is what follows the last of them.
        reasoning = (decode(ids[:start], skip_special_tokens=True) + reasoning).strip().removeprefix(opener).strip()
        message = {"role": "assistant", "content": content.lstrip("\n") if closed else content}
        return message | ({"reasoning_content": reasoning} if reasoning else {})


def _turns(messages: list[Message]) -> Iterator[tuple[Message, bool]]:
    """Each turn, and whether the target is asked for it. One that is asked for is empty, or a recorded tool call."""
    roles = [message["role"] for message in messages]
    opening = roles.index("user")
    unanswered = "assistant" not in roles[opening:]
    for turn, (message, following) in enumerate(zip(messages, [*roles[1:], None], strict=True)):
        if turn > opening and message["role"] == "assistant" and message.get("train", True):
            replayed = following == "tool" or (following and message.get("tool_calls"))
            yield message if replayed else {}, True
            continue
        yield message, False
        if (message["role"] == "user" and unanswered) or (message["role"] in ("user", "tool") and not following):
            yield {}, True
