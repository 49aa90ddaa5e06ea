"""Hashes that name results after their inputs, and checksums that guard their bytes."""

import hashlib
import json
from typing import IO, Any

import xxhash


def fingerprint(*inputs: Any) -> str:
    """80 bits that change whenever the JSON value of `inputs` does."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:20]


def new_checksum() -> xxhash.xxh3_128:
    return xxhash.xxh3_128()


def checksum_of(stream: IO[bytes]) -> str:
    checksum = new_checksum()
    while block := stream.read(1 << 23):
        checksum.update(block)
    return checksum.hexdigest()
