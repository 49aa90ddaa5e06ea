"""Read text to which a chat template has already been applied, so that it is not applied a second time."""

import re
from itertools import pairwise

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats import harmony
from hs_assets.conversations.formats.fields import Fields

RENDERED = "already rendered"

# The header of a turn in each family of templates. Its group names the speaker.
HEADERS = [
    re.compile(pattern)
    for pattern in (
        r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>|\Z)",
        r"<\|(?:start_header_id|header_start)\|>(\w+)<\|(?:end_header_id|header_end)\|>\n{0,2}",
        r"<start_of_turn>(\w+)\n?",
        r"<\|start_of_role\|>(\w+)<\|end_of_role\|>",
        r"<\|im_(system|user|assistant)\|>\w+<\|im_middle\|>",
        r"<\|(system|user|assistant|observation)\|>\n?",
        r"<\uff5c(begin▁of▁sentence|User|Assistant)\uff5c>",
        r" ?\[(SYSTEM_PROMPT|INST|/INST)\] ?",
        r"\n\n(Human|Assistant): ?",
    )
]
BARE_HEADER = re.compile(r"(?:\A|\n)(system|user|assistant)\n")  # ChatML, decoded without its special tokens
BARE_END = re.compile(r"\nassistant\n(?:<think>\s*(?:</think>\s*)?)?\Z")
SPEAKERS = {"begin▁of▁sentence": "system", "SYSTEM_PROMPT": "system", "INST": "user", "/INST": "assistant"}
START = re.compile(r"(?:<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|\[gMASK\]|<sop>|<\|endoftext\|>|<pad>)* ?")
MAY_START = ("<", "[", "]~", "\n\nHuman:", "Human:", " [INST]", "system\n", "user\n")
_END = r"<[|\uff5c](?:im_end|eot_id|eom_id|eot|end|endoftext|end_of_text|return|end▁of▁sentence)[|\uff5c]>"
_END += "|<end_of_turn>|<eos>|<pad>"
END = re.compile(rf"(?:(?:{_END}|</s>|<s>|\[/SYSTEM_PROMPT\])\s*){{1,4}}\Z")
ANSWER_END = re.compile(rf"(?<![ `'\"])(?:(?:{_END})\s*){{1,4}}\Z")
MARKER = re.compile(r"<[|\uff5c][\w▁]+[|\uff5c]>|\]~!?b[\[\]]|<BOS_TOKEN>|<[a-z]+:bos>")
ASSISTANT_MARKER = re.compile(r"(?:[|\uff5c\]>]|<[|\uff5c])(?:assistant|chatbot|model|bot|ai)(?![a-z])", re.IGNORECASE)
# What templates add to the system prompt or to a turn, and would add again.
LLAMA_DATES = re.compile(r"\A(?:Environment: ipython\n)?Cutting Knowledge Date: .*\nToday Date: .*\n\n")
SMOLLM_METADATA = re.compile(r"\A## Metadata\n\n(?:.+\n){2,3}\n## Custom Instructions\n\n((?s:.*))\n\n\Z")
LLAMA_2_SYSTEM = re.compile(r"<<SYS>>\n(.*?)\n<</SYS>>\n\n", re.S)
EMPTY_REASONING = re.compile(r"\s*(?:<think>\s*)?</think>\s*")


def turns_of(text: str) -> list[Fields] | None:
    """Return the turns of a rendered prompt or conversation, or None for any other text.

    An answer that the text leaves open has `prefill`. Raises InvalidRow if the markup is not known.
    """
    if not text.startswith(MAY_START):
        return None
    if text.startswith("<|start|>") and (turns := harmony.turns_in_text(text)):
        return turns
    if text.startswith(("system\n", "user\n")):
        return _split(text, list(BARE_HEADER.finditer(text))) if BARE_END.search(text[-50:]) else None
    if text.startswith("Human:"):  # a transcript that was stripped
        text = f"\n\n{text}"
    start = START.match(text)
    body = text[start.end() :] if start else text
    for header in HEADERS:
        if header.match(body):
            return _split(body, list(header.finditer(body)))
    if MARKER.match(body) and len(MARKER.findall(body)) > 2 and ASSISTANT_MARKER.search(body):
        raise InvalidRow(RENDERED, "its chat template is not known, so log the messages or the token ids")
    return None


def turns_in_rollout(prompt: str, answer: str) -> list[Fields] | None:
    """Return the turns in the answer to a rendered prompt, if it goes on through another's turn. Else None."""
    for header in (*HEADERS, BARE_HEADER):
        found = list(header.finditer(prompt))
        if found and len(header.findall(answer)) > 1:
            text = prompt[found[-1].start() :] + answer
            turns = _split(text, list(header.finditer(text)), needs_user=False) or []
            return [{key: value for key, value in turn.items() if key != "prefix"} for turn in turns]
    return None


def without_header(answer: str) -> str:
    """Return the answer to a rendered prompt without the assistant's header, if it starts with that."""
    found = next(filter(None, (header.match(answer) for header in HEADERS)), None)
    is_header = found and SPEAKERS.get(found[1], found[1]).lower() in ("assistant", "model")
    return answer[found.end() :] if found and is_header else answer


def without_end(answer: str, is_raw: bool) -> str:
    """Return an answer without the end-of-turn markers and padding after it. `is_raw` says that they are likely."""
    if not answer.rstrip().endswith((">", "]")):
        return answer
    end = len(answer)
    while found := (END if is_raw else ANSWER_END).search(answer, max(0, end - 200), end):
        end = found.start()
    return answer[:end]


def _split(text: str, headers: list[re.Match[str]], needs_user: bool = True) -> list[Fields] | None:
    turns: list[Fields] = []
    is_closed = False
    for header, following in pairwise([*headers, None]):
        assert header
        raw = text[header.end() : following.start() if following else None]
        content = without_end(raw, is_raw=True)
        is_closed = content != raw
        role = SPEAKERS.get(header[1], header[1]).lower()
        if role == "system":
            content = SMOLLM_METADATA.sub(r"\1", LLAMA_DATES.sub("", content))
        elif role == "assistant" and following and (empty := EMPTY_REASONING.match(content)):
            content = content[empty.end() :]
        elif header[1] == "INST" and (system := LLAMA_2_SYSTEM.match(content)):
            turns.append({"role": "system", "content": system[1]})
            content = content[system.end() :]
        if content or role != "system":
            turns.append({"role": role, "content": content})
    roles = {turn["role"] for turn in turns}
    if (needs_user and roles.isdisjoint(("user", "human"))) or not (is_closed or roles & {"assistant", "model"}):
        return None  # it only starts like a rendered text
    last = turns[-1]
    if last["role"] in ("assistant", "model") and not is_closed:
        if EMPTY_REASONING.fullmatch(last["content"]):
            turns[-1] = {"role": "system", "settings": {"enable_thinking": False}}
        elif last["content"].strip() in ("", "<think>"):
            turns.pop()
        else:
            last["prefix"] = True
    return turns
