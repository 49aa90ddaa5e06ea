"""Read ModelOpt's dumps, which have one `.pt` file for each sample, with its tokens and its hidden states."""

import posixpath
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fsspec.implementations.local import LocalFileSystem

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.labels import clean_label

if TYPE_CHECKING:
    from torch import Tensor

MALFORMED = "malformed dump file"
MAX_TOKENS = 1 << 22


@dataclass(frozen=True)
class DumpedSample:
    input_ids: "Tensor"  # [tokens]
    loss_mask: "Tensor"  # all ones if the file has none, as in ModelOpt
    last: "Tensor"  # the final hidden state: [tokens, hidden]
    auxiliary: "Tensor"  # the aux hidden states: [tokens, layers, hidden]


def dump_id(name: str) -> str:
    """Return the row id of a dump file, which is its name without the suffix."""
    return clean_label(posixpath.basename(name).removesuffix(".pt"))


def dump_row(fs: Any, name: str) -> dict[str, Any] | InvalidRow:
    """Return the file as a tokenized row, or the reason why it is not one."""
    try:
        dumped = read_dump(fs, name)
    except InvalidRow as problem:
        return problem
    return {"id": dump_id(name), "input_ids": dumped.input_ids.tolist(), "loss_mask": dumped.loss_mask.tolist()}


def read_dump(fs: Any, name: str) -> DumpedSample:
    """Return the tensors of a dump file, or raise InvalidRow. No code in the file is run.

    A local file is memory-mapped, so its states are read only if they are used.
    """
    import torch

    try:
        if isinstance(fs, LocalFileSystem):
            saved = torch.load(name, map_location="cpu", weights_only=True, mmap=True)
        else:
            with fs.open(name, "rb") as stream:
                saved = torch.load(stream, map_location="cpu", weights_only=True)
    except Exception:  # torch has no one error for a damaged file, and its message advises unpickling
        raise InvalidRow(MALFORMED, "it is damaged, or holds more than tensors") from None
    try:
        return _to_sample(saved)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, ZeroDivisionError):
        raise InvalidRow(MALFORMED, "it needs input_ids, and hidden_states with a row for each") from None


def _to_sample(saved: Any) -> DumpedSample:
    import torch

    if isinstance(saved, list):  # TensorRT-LLM writes a list of one sample
        (saved,) = saved
    ids = torch.as_tensor(saved["input_ids"])
    last = saved["hidden_states" if "hidden_states" in saved else "hidden_state"]
    tokens = ids.numel()
    hidden = last.shape[-1]
    if not 0 < tokens <= MAX_TOKENS or ids.is_floating_point() or not last.is_floating_point():
        raise ValueError
    auxiliary = saved.get("aux_hidden_states", last[..., :0])
    if auxiliary.numel() and auxiliary.numel() != tokens * auxiliary.shape[-1]:
        raise ValueError
    mask = saved.get("loss_mask")
    return DumpedSample(
        ids.reshape(tokens),
        torch.ones(tokens).int() if mask is None else torch.as_tensor(mask).reshape(tokens).bool().int(),
        last.detach().reshape(tokens, hidden),
        auxiliary.detach().reshape(tokens, auxiliary.numel() // (tokens * hidden), hidden),
    )
