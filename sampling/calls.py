"""Turns what the rules ask for on one step into model calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .denoiser import Denoiser, Query, Shadows, hidden_states
from .rule import Probe, Shown


class Canvas(NamedTuple):
    """Rows to complete. Only the last W slots can be editable, and only they get logits."""

    tokens: Int[Array, "B L"]  # The mask id where a token is wanted.
    present: Bool[Array, "B L"]  # False at padding, which may lie anywhere.
    editable: Bool[Array, "B W"]  # A visible token that is editable is a draft.


class ModelOutputs(NamedTuple):
    """The window's hidden states, of which `unembed` makes logits."""

    hidden: Float[Array, "B W *D"]
    probed: list[Float[Array, "B W *D"] | None]  # For each rule that asked.
    passes: Int[Array, " B"]
    positions: Int[Array, " B"]


def call_model(
    denoiser: Any,
    canvas: Canvas,
    memory: Float[Array, "B L D"] | None,
    shown: Shown,
    probes: Sequence[Probe | None],
    shadowing: int | None,
    shadow_slots: int,
    shadows_counted: Int[Array, " B"],
) -> ModelOutputs:
    """One call, which also answers the probe of rule `shadowing`. Other probes cost a call each.

    Of the `shadow_slots`, each row is charged for `shadows_counted`, whether it uses them or not.
    """
    window, size = canvas.editable.shape[1], canvas.present.sum(axis=1)
    plain = Query.of(canvas.tokens, canvas.present)._replace(memory=memory)
    query = _showing(plain, shown.tokens)
    if shown.shift is not None:
        embeddings = denoiser.table[query.tokens]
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
    """With other tokens in the window. Their history goes too, or it would give them away."""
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
    denoiser: Any, query: Query, probe: Probe, count: int
) -> tuple[Float[Array, "B W *D"], Float[Array, "B W *D"]]:
    """The window's hidden states and its shadows', from one call with `count` more slots."""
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
