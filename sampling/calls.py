"""Makes the model calls that the rules request on one step."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .denoiser import (
    Denoiser,
    Query,
    Shadows,
    hidden_states,
    table,
)
from .rule import Probe, Shown


class Canvas(NamedTuple):
    """A batch of rows to complete.

    Only the last W slots (array indices) of a row, its window, can be editable and get logits.

    Attributes:
        tokens: The token ids, with the mask id wherever a token is to be generated.
        present: False at padding, which may be anywhere in a row.
        editable: The slots that the sampler may write. An unmasked one holds a draft to repair.
    """

    tokens: Int[Array, "B L"]
    present: Bool[Array, "B L"]
    editable: Bool[Array, "B W"]


class ModelOutputs(NamedTuple):
    """The hidden states of the window, which `unembed` turns into logits, and their cost."""

    hidden: Float[Array, "B W *D"]
    probed: list[Float[Array, "B W *D"] | None]  # One per rule: the answer to its probe, if any.
    passes: Int[Array, " B"]
    positions: Int[Array, " B"]


def call_model(
    denoiser: Denoiser,
    canvas: Canvas,
    memory: Float[Array, "B L D"] | None,
    shown: Shown,
    probes: Sequence[Probe | None],
    shadowing: int | None,
    shadow_slots: int,
    shadows_counted: Int[Array, " B"],
) -> ModelOutputs:
    """Runs the model for one step, and answers the rules' probes.

    The main call answers the probe of the rule at index `shadowing`, with `shadow_slots` extra
    slots. Each row is charged for `shadows_counted` of them, whether or not it uses them. Every
    other probe costs one more call.
    """
    window, size = canvas.editable.shape[1], canvas.present.sum(axis=1)
    plain = Query.of(canvas.tokens, canvas.present)._replace(memory=memory)
    query = _showing(plain, shown.tokens)
    if shown.shift is not None:
        embeddings = table(denoiser)[query.tokens]
        shift = shown.shift.astype(embeddings.dtype)
        query = query._replace(embeddings=embeddings.at[:, -window:].add(shift))

    probed: list[Float[Array, "B W *D"] | None] = [None] * len(probes)
    passes, positions = jnp.ones_like(size), size
    if shadowing is not None and (probe := probes[shadowing]):
        hidden, probed[shadowing] = _with_shadows(denoiser, query, probe, shadow_slots)
        positions += shadows_counted
    else:
        hidden = hidden_states(denoiser, query, window)
    for index, probe in enumerate(probes):
        if probe and index != shadowing:
            needed = probe.at.any(axis=1) & probe.needed
            probed[index] = _second_call(denoiser, plain, probe, needed, hidden)
            passes, positions = passes + needed, positions + needed * size
    return ModelOutputs(hidden, probed, passes, positions)


def _showing(query: Query, window: Int[Array, "B W"]) -> Query:
    """Replaces the window's tokens, and clears the memory of changed ones, which would leak."""
    tokens = query.tokens.at[:, -window.shape[1] :].set(window)
    if query.memory is not None:
        query = query._replace(memory=query.memory * (tokens == query.tokens)[..., None])
    return query._replace(tokens=tokens)


def _second_call(
    denoiser: Denoiser,
    query: Query,
    probe: Probe,
    needed: Bool[Array, " B"],
    like: Float[Array, "B W *D"],
) -> Float[Array, "B W *D"]:
    window = like.shape[1]
    hidden = jnp.where(probe.at | probe.hidden, denoiser.mask_id, query.tokens[:, -window:])
    query = _showing(query, hidden)
    return jax.lax.cond(
        needed.any(), lambda: hidden_states(denoiser, query, window), lambda: jnp.zeros_like(like)
    )


def _with_shadows(
    denoiser: Denoiser, query: Query, probe: Probe, count: int
) -> tuple[Float[Array, "B W *D"], Float[Array, "B W *D"]]:
    """Returns the hidden states of the window and of `count` shadow slots, from one call."""
    window, rows = probe.at.shape[1], jnp.arange(len(probe.at))[:, None]
    twins = jnp.argsort(~probe.at, axis=1)[:, :count]
    used, masks = probe.at[rows, twins], jnp.full_like(twins, denoiser.mask_id)
    seen = query.present.at[:, -window:].min(~probe.hidden)
    shadows = Query(
        tokens=masks,
        positions=query.positions[:, -window:][rows, twins],
        present=jnp.zeros_like(used),
        shadows=Shadows(jnp.ones_like(used), used),
    )
    query = query._replace(shadows=Shadows(jnp.zeros_like(seen), seen))
    query = query.followed_by(shadows, denoiser)
    own, shadow = jnp.split(hidden_states(denoiser, query, window + count), [window], axis=1)
    return own, jnp.zeros_like(own).at[rows, twins].set(shadow)
