"""Convert rows that are already tokenized, and come as token ids with a loss mask or labels."""

from itertools import compress
from typing import Any

from hs_assets.conversations.conversation import SERVED, InvalidRow
from hs_assets.conversations.formats.fields import Fields, decoded, first_of

IDS = ("input_ids", "token_ids")
PROMPT_IDS = ("prompt_ids", "prompt_token_ids", "prompt_input_ids")
ANSWER_IDS = (
    *("completion_ids", "completion_token_ids", "completion_input_ids", "response_ids", "response_token_ids"),
    *("output_ids", "output_token_ids", "generation_token_ids"),
)
MASKS = ("loss_mask", "loss_masks", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "completion_mask")
COLUMNS = (*IDS, *PROMPT_IDS)
IGNORED = -100
BAD_TOKENS = "malformed tokens"


def to_tokens(row: Fields) -> tuple[list[int], list[int]]:
    """Return a row's token ids without their padding, and a loss mask that is 1 where every mask in the row is 1."""
    ids, masks = _ids_and_masks(row)
    if not masks:
        raise InvalidRow("tokens without a mask", "add loss_mask, or labels that are -100 outside the answers")
    mask = [min(flags) for flags in zip(*masks, strict=True)]
    attended = _mask(row["attention_mask"], "attention_mask", len(ids)) if "attention_mask" in row else [1] * len(ids)
    positions = list(compress(_numbers(row.get("position_ids", []), "position_ids"), attended))
    if positions.count(0) > 1 or len(_numbers(row.get("seq_lengths", []), "seq_lengths")) > 1:
        raise InvalidRow("packed tokens", "give each conversation a row of its own")
    ids = list(compress(ids, attended))
    mask = list(compress(mask, attended))
    if not any(mask[1:]):
        raise InvalidRow("no answer", "its mask trains no token")
    return ids, mask


def to_ids(value: Any, name: str) -> list[int]:
    """Return the token ids in the field `name`, or raise InvalidRow."""
    ids = _numbers(value, name)
    _check_range(ids)
    return ids


def served_ids(prompt_ids: Any, answer_ids: Any) -> Fields:
    """Return the keys of an answer that hold its ids as a server logged them. They are checked when it is tokenized."""
    try:
        found = {"token_ids": to_ids(answer_ids, "the answer"), "tokenizer": SERVED}
        return found | ({"prompt_token_ids": to_ids(prompt_ids, "the prompt")} if prompt_ids else {})
    except InvalidRow:  # the text will do
        return {}


def _ids_and_masks(row: Fields) -> tuple[list[int], list[list[int]]]:
    """Return a row's token ids, and every loss mask that it gives or implies."""
    masks = []
    prompt = first_of(row, *PROMPT_IDS)
    if prompt is not None and "input_ids" not in row:
        prompt_ids = _numbers(prompt, "the prompt")
        answer_ids = _numbers(first_of(row, *ANSWER_IDS, *IDS) or [], "the answer")
        masks.append([0] * len(prompt_ids) + [1] * len(answer_ids))
        ids = prompt_ids + answer_ids
    else:
        ids = _numbers(first_of(row, *IDS), "input_ids")
    _check_range(ids)
    masks += [_mask(row[name], name, len(ids)) for name in MASKS if name in row]
    if "labels" in row:
        masks.append(_mask_from_labels(ids, _numbers(row["labels"], "labels", len(ids))))
    return ids, masks


def _check_range(ids: list[int]) -> None:
    if not ids or min(ids) < 0 or max(ids) >= 2**31:
        raise InvalidRow(BAD_TOKENS, "an id is out of range")


def _mask_from_labels(ids: list[int], labels: list[int]) -> list[int]:
    for aligned in (labels, [IGNORED, *labels[:-1]]):  # some trainers store them shifted
        if all(label in (token, IGNORED, -1) for token, label in zip(ids, aligned, strict=True)):
            return [int(label >= 0) for label in aligned]
    raise InvalidRow(BAD_TOKENS, "the labels are neither the input_ids nor -100")


def _mask(value: Any, name: str, length: int) -> list[int]:
    mask = _numbers(value, name, length)
    if not set(mask) <= {0, 1}:
        raise InvalidRow(BAD_TOKENS, f"{name} holds more than 0 and 1")
    return mask


def _numbers(value: Any, name: str, length: int | None = None) -> list[int]:
    value = decoded(value)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # a batch of one
        value = value[0]
    if not isinstance(value, list) or not all(isinstance(n, int | float) and n % 1 == 0 for n in value):
        raise InvalidRow(BAD_TOKENS, f"{name} is not a list of whole numbers")
    if length is not None and len(value) != length:
        raise InvalidRow(BAD_TOKENS, f"{name} has {len(value)} values for {length} tokens")
    return list(map(int, value))
