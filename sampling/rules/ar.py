"""Autoregressive decoding."""

from typing import ClassVar

from ..rule import Rule


class Ar(Rule):
    """One causal pass over the prompt, and then one for each further token: see `causal.py`."""

    loop: ClassVar = "causal"
    unused: ClassVar = ("steps", "block_size", "cache")
    noise: ClassVar[str | None] = None

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"next_token"})
