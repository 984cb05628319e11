"""Splits generated examples by hash, so that no seed or size leaks test data into training."""

import zlib

SPLITS = ("test", "validation", "train")


def split_of(example: bytes) -> str:
    """Returns the example's split: 1/8 go to test, 1/8 to validation and the rest to train."""
    return SPLITS[min(zlib.crc32(example) % 8, 2)]
