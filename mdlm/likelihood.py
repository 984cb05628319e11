"""A model's likelihood, or its bound, over any number of rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mdlm.data.pairs import Pair
from mdlm.data.rows import Batch
from mdlm.errors import InputError
from mdlm.generation import LanguageModel
from mdlm.objectives.block import clean_pass
from mdlm.objectives.choose import build
from mdlm.objectives.masked import Masked
from mdlm.objectives.uniform import Uniform
from mdlm.parallel.placement import fitting_rows, gathered, mesh_of, spread
from mdlm.sampling.denoiser import abilities, noise
from mdlm.sizes import round_up
from mdlm.templates import missing_opening

Bound = Masked | Uniform | None  # None is the exact next-token likelihood.


def bound_of(model: LanguageModel) -> Bound:
    kind = {"mask": Masked, "uniform": Uniform}.get(noise(model.denoiser))
    return build(kind, model.config, model.tokenizer) if kind else None


class Scored(NamedTuple):
    nats: Float[np.ndarray, "_ N L"]  # For each draw. An exact likelihood is one.
    likeliest: Bool[np.ndarray, "N L"] | None  # Whether each target is its slot's argmax.


def score_rows(
    model: Any,
    bound: Bound,
    rows: Batch,
    *,
    draws: int,
    batch_size: int,
    seed: int,
    numbers: Int[np.ndarray, " N"] | None = None,
    likeliest: bool = False,
) -> Scored:
    """A row's noise depends on the seed and its number alone, which is by default its index."""
    count, results, mesh = len(rows.tokens), [], mesh_of(model)
    batch_size = fitting_rows(batch_size, mesh)
    numbers = np.arange(count) if numbers is None else numbers
    for start in range(0, count, batch_size):
        part = np.minimum(np.arange(start, start + batch_size), count - 1)  # One shape for all.
        batch, own = spread((rows.rows(part), numbers[part]), mesh)
        results.append(_score(model, bound, batch, own, np.uint32(seed), draws, likeliest))
    nats, top = zip(*gathered(results), strict=True)
    joined = np.concatenate(nats, axis=1, dtype=np.float64)[:, :count]
    return Scored(joined, np.concatenate(top)[:count] if likeliest else None)


@jax.jit(static_argnames=("bound", "draws", "likeliest"))
def _score(
    model: Any,
    bound: Bound,
    batch: Batch,
    numbers: Int[Array, " B"],
    seed: Any,
    draws: int,
    likeliest: bool,
) -> tuple[Float[Array, "_ B L"], Bool[Array, "B L"] | None]:
    clean, keys = (
        clean_pass(model, batch),
        jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers),
    )
    logits = clean.next_logits and clean.next_logits.whole()
    if bound is None:
        nats = clean.next_token_nats(batch)[None]
    else:
        nats = jax.lax.map(
            lambda i: bound.bound(clean.denoiser, batch, keys, i, draws), jnp.arange(draws)
        )
        query = batch.query(jnp.where(batch.targets, model.mask_id, batch.tokens))
        logits = clean.denoiser(query, batch.tokens.shape[1]) if likeliest else None
    if logits is None or not likeliest:
        return nats, None
    return nats, logits.at[..., model.mask_id].set(-jnp.inf).argmax(axis=-1) == batch.tokens


class Continuation(NamedTuple):
    nats: float
    greedy: bool  # For a diffusion model: in one pass with all of it masked. Only if asked for.
    passes: int
    positions: int


def longest_pair(model: LanguageModel) -> int:
    """The most tokens that `score_continuations` takes at once."""
    return model.config.data.length - len([*missing_opening(model), *model.tokenizer.roles.suffix])


def score_continuations(
    model: LanguageModel,
    pairs: Sequence[Pair],
    *,
    draws: int = 16,
    batch_size: int = 1,
    seed: int = 0,
    greedy: bool = False,
) -> list[Continuation]:
    """-ln p(continuation | prompt): exact if the model predicts the next token, and else a bound.

    A single masked token needs one draw, and is exact too. No pair's result depends on the others.
    """
    bound = None if "next_token" in abilities(model.denoiser) else bound_of(model)
    length, suffix = model.config.data.length, model.tokenizer.roles.suffix
    openings = [missing_opening(model, ids[:given]) for ids, given in pairs]
    pairs = [Pair([*x, *ids], len(x) + n) for x, (ids, n) in zip(openings, pairs, strict=True)]
    groups: dict[tuple[int, int], list[int]] = {}
    for index, (ids, given) in enumerate(pairs):
        if len(ids) + len(suffix) > length:
            raise InputError(
                f"a text of {len(ids)} tokens is too long for the model's length of {length}; "
                "use fewer shots or shorter texts"
            )
        single = bound is None or (isinstance(bound, Masked) and len(ids) - given == 1)
        shape = min(round_up(len(ids) + len(suffix)), length), 1 if single else draws
        groups.setdefault(shape, []).append(index)

    results = {}
    for (width, count), members in groups.items():
        tokens, targets = np.full((len(members), width), -1), np.zeros((len(members), width), bool)
        for row, (ids, given) in enumerate(pairs[index] for index in members):
            tokens[row, : len(ids) + len(suffix)], targets[row, given : len(ids)] = (
                [*ids, *suffix],
                True,
            )
        rows, numbers = Batch.of(tokens)._replace(targets=targets), np.zeros(len(members), int)
        options: dict[str, Any] = {"draws": count, "batch_size": batch_size, "seed": seed}
        nats, top = score_rows(
            model.denoiser, bound, rows, numbers=numbers, likeliest=greedy, **options
        )
        passes = 1 if bound is None else count + greedy + ("blocks" in abilities(model.denoiser))
        for row, index in enumerate(members):
            right = top is not None and bool(top[row, targets[row]].all())
            size = int(rows.present[row].sum())
            results[index] = Continuation(nats[:, row].sum() / count, right, passes, passes * size)
    return [results[index] for index in range(len(pairs))]
