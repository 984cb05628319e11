"""Grouped-query attention. H query heads, G K/V heads, K head width."""

from jaxtyping import Array, Float

from mdlm.model.attention import dense
from mdlm.model.config import ModelConfig
from mdlm.model.patterns import Pattern

Entries = tuple[Float[Array, "B G _ K"], Float[Array, "B G _ K"]]  # One layer's keys and values.


def attend(
    q: Float[Array, "B L H K"],
    own: Entries,
    cached: Entries | None,
    pattern: Pattern,
    config: ModelConfig,
) -> Float[Array, "B L H K"]:
    parts = [dense.Keys(*own, pattern.own())]
    if cached:
        parts.append(dense.Keys(*cached, pattern.cached()))
    return dense.attend(q, parts)
