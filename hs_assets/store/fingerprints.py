"""Hashes that name results after their inputs, and checksums that guard their bytes."""

import hashlib
import json
from typing import IO, Any

import xxhash


def fingerprint(*inputs: Any) -> str:
    """Return a hash of 80 bits that changes whenever the JSON value of `inputs` does."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:20]


def new_checksum() -> xxhash.xxh3_128:
    """Return an empty running checksum."""
    return xxhash.xxh3_128()


def checksum_of(stream: IO[bytes]) -> str:
    """Read a stream to its end and return its checksum."""
    checksum = new_checksum()
    while block := stream.read(1 << 23):
        checksum.update(block)
    return checksum.hexdigest()
