"""A generated example's hash fixes its split, so no seed or size puts a test one into training."""

import zlib

SPLITS = ("test", "validation", "train")


def split_of(example: bytes) -> str:
    """An eighth each for the test and for validation."""
    return SPLITS[min(zlib.crc32(example) % 8, 2)]
