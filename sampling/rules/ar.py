"""Autoregressive decoding."""

from typing import ClassVar

from ..rule import Rule


class Ar(Rule):
    """Decodes left to right, with one pass for the prompt and one per token. See `causal.py`."""

    loop: ClassVar = "causal"
    unused: ClassVar = ("steps", "block_size", "cache")
    noise: ClassVar[str | None] = None

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"next_token"})
