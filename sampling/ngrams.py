"""N-gram lookup, which predicts that a row repeats what followed the same tokens before."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

LONGEST_MATCH = 8


class Match(NamedTuple):
    token: Int[Array, "*B"]  # The token that followed the match.
    length: Int[Array, "*B"]  # How many tokens matched. 0 if the last token is new to the row.


def longest_match(tokens: Int[Array, " L"], end: Int[Array, ""]) -> Match:
    """Finds the longest n-gram before `end` that also occurs earlier, at its latest occurrence."""
    places, back = jnp.arange(len(tokens)), jnp.arange(1, LONGEST_MATCH + 1)
    earlier = places[:, None] - back[None]
    suffix = tokens.at[end - back].get(mode="clip")
    equal = (tokens[earlier.clip(0)] == suffix[None]) & (earlier >= 0)
    lengths = jnp.cumprod(equal, axis=1).sum(axis=1) * (places < end)
    place = jnp.argmax(lengths * len(tokens) + places * (places < end))
    return Match(tokens[place], lengths[place])
