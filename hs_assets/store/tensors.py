"""safetensors files written straight from the caller's memory.

The library's own writer copies the whole file first, needs a local path or returns it as one
bytes object, and reorders tensors, which would scatter a sample across its part.
"""

import json
from collections.abc import Mapping

import torch

from hs_assets.store.artifacts import Writer

DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
}


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor, without a copy."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def write_tensors(writer: Writer, name: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Write the tensors in the order given, and return the byte at which each starts in the file."""
    entries = {}
    starts = {}
    size = 0
    for key, tensor in tensors.items():
        starts[key] = size
        size += tensor.nbytes
        entries[key] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [starts[key], size]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with writer.create(name) as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            stream.write(bytes_of(tensor.detach().cpu().contiguous()))
    return {key: 8 + len(header) + start for key, start in starts.items()}
