"""Computes a model's likelihood, or a bound on it, over any number of rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mdlm.checkpoints.description import Model
from mdlm.core.errors import InputError
from mdlm.core.sizes import round_up
from mdlm.data.pairs import Pair
from mdlm.data.rows import Batch
from mdlm.inference.results import Likelihood
from mdlm.inference.templates import missing_opening
from mdlm.model.logits import Logits
from mdlm.objectives.block import CleanPass, clean_pass
from mdlm.objectives.masked import Masked
from mdlm.objectives.parts import cross_entropy
from mdlm.objectives.uniform import Uniform
from mdlm.parallel.placement import fitting_rows, gathered, mesh_of, spread
from mdlm.sampling.denoiser import Denoiser, abilities, noise

Bound = Masked | Uniform | None  # None is the exact next-token likelihood.


def bound_of(model: Model) -> Bound:
    denoiser, tokenizer, size = model.denoiser, model.tokenizer, model.description.block_size
    if noise(denoiser) != "uniform":
        return Masked(block_size=size) if noise(denoiser) == "mask" else None
    loss = "cross_entropy" if "posterior" in abilities(denoiser) else "bound"
    ids: Any = {"mask_id": tokenizer.mask_id, "vocab_size": tokenizer.size}
    return Uniform(unused=tokenizer.unused, block_size=size, uniform_loss=loss, **ids)


class Scored(NamedTuple):
    nats: Float[np.ndarray, "_ N L"]  # One entry per noise draw, or just one if exact.
    likeliest: Bool[np.ndarray, "N L"] | None  # Whether each target is its position's argmax.


def score_rows(
    model: Denoiser,
    bound: Bound,
    rows: Batch,
    *,
    draws: int,
    batch_size: int,
    seed: int,
    numbers: Int[np.ndarray, " N"] | None = None,
    likeliest: bool = False,
) -> Scored:
    """Scores each token. A row's noise depends only on `seed` and its number (default: index)."""
    count, results, mesh = len(rows.tokens), [], mesh_of(model)
    numbers = np.arange(count) if numbers is None else numbers
    for part in _batches(count, fitting_rows(batch_size, mesh)):
        batch, own = spread((rows.rows(part), numbers[part]), mesh)
        results.append(_score(model, bound, batch, own, np.uint32(seed), draws, likeliest))
    nats, top = zip(*gathered(results), strict=True)
    joined = np.concatenate(nats, axis=1, dtype=np.float64)[:, :count]
    return Scored(joined, np.concatenate(top)[:count] if likeliest else None)


@jax.jit(static_argnames=("bound", "draws", "likeliest"))
def _score(
    model: Denoiser,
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
    if bound is None:
        nats = clean.next_token_nats(batch)[None]
    else:
        nats = jax.lax.map(
            lambda i: bound.bound(clean.denoiser, batch, keys, i, draws), jnp.arange(draws)
        )
    if not likeliest:
        return nats, None
    logits = _target_logits(clean, bound, batch)
    return nats, logits.map(lambda z: _argmax(z, model.mask_id)) == batch.tokens


def _target_logits(clean: CleanPass, bound: Bound, batch: Batch) -> Logits:
    """Returns the next-token logits or, with a bound, those of a pass with all targets masked."""
    if bound is None:
        assert clean.next_logits is not None
        return clean.next_logits
    masked = jnp.where(batch.targets, clean.denoiser.mask_id, batch.tokens)
    return Logits.of(clean.denoiser, batch.query(masked))


def _argmax(logits: Float[Array, "B n V"], mask_id: int) -> Int[Array, "B n"]:
    return logits.at[..., mask_id].set(-jnp.inf).argmax(axis=-1)


@jax.jit(static_argnames="bound")
def _score_candidates(
    model: Denoiser, bound: Bound, batch: Batch, candidates: Int[Array, "B K"]
) -> tuple[Float[Array, "B K"], Bool[Array, "B K"]]:
    """Returns each candidate's -ln p at its row's single target, and whether it is the argmax."""
    hidden, head, _ = _target_logits(clean_pass(model, batch), bound, batch)
    rows, target = jnp.arange(len(candidates)), batch.targets.argmax(axis=1)
    logits = head(jax.tree.map(lambda x: x[rows, target][:, None], hidden))
    repeated = jnp.broadcast_to(logits, (*candidates.shape, logits.shape[-1]))
    nats = cross_entropy(repeated, candidates, mask_id=model.mask_id)
    return nats, _argmax(logits, model.mask_id) == candidates


class Continuation(NamedTuple):
    nats: float
    # Whether all tokens are the argmax, if asked. A diffusion model sees them all masked at once.
    greedy: bool
    passes: int
    positions: int


def longest_pair(model: Model) -> int:
    """Returns the most tokens that a pair given to `score_continuations` may have."""
    about = model.description
    return about.length - len([*about.opening, *model.tokenizer.roles.suffix])


def check_length(tokens: int, length: int) -> None:
    if tokens > length:
        raise InputError(
            f"a text of {tokens} tokens is too long for the model's length of {length}; "
            "shorten it (in a benchmark, use fewer shots)"
        )


def score_continuations(
    model: Model,
    pairs: Sequence[Pair],
    *,
    draws: int = 16,
    batch_size: int = 1,
    seed: int = 0,
    greedy: bool = False,
    suffix: Sequence[int] | None = None,
) -> list[Continuation]:
    """Returns -ln p(continuation | prompt), exactly for a next-token model and else as a bound.

    Each pair is scored independently. Except under uniform noise, one-token continuations are exact
    too, and those with the same prompt share a row, whose cost is counted for the first of them.
    `suffix` follows each continuation unscored, and defaults to the tokenizer's, such as [SEP].
    """
    bound = None if "next_token" in abilities(model.denoiser) else bound_of(model)
    suffix = model.tokenizer.roles.suffix if suffix is None else suffix
    about = model.description
    openings = [missing_opening(about, ids[:given]) for ids, given in pairs]
    pairs = [Pair([*x, *ids], len(x) + n) for x, (ids, n) in zip(openings, pairs, strict=True)]
    # Groups the rows by shape, and lists the indices of the pairs that share each row.
    groups: dict[tuple[int, bool], dict[Any, list[int]]] = {}
    for index, (ids, given) in enumerate(pairs):
        check_length(len(ids) + len(suffix), about.length)
        single = len(ids) - given == 1 and not isinstance(bound, Uniform)
        shape = min(round_up(len(ids) + len(suffix)), about.length), single
        key = tuple(ids[:given]) if single else index
        groups.setdefault(shape, {}).setdefault(key, []).append(index)

    results = {}
    for (width, single), group in groups.items():
        members = list(group.values())
        rows = pair_rows([pairs[indices[0]] for indices in members], suffix, width)
        count = 1 if single or bound is None else draws
        if single:
            candidates = [[pairs[index].tokens[-1] for index in indices] for indices in members]
            nats, right = _candidate_scores(model.denoiser, bound, rows, candidates, batch_size)
        else:
            options: dict[str, Any] = {"draws": count, "batch_size": batch_size, "seed": seed}
            numbers = np.zeros(len(members), int)
            drawn, top = score_rows(
                model.denoiser, bound, rows, numbers=numbers, likeliest=greedy, **options
            )
            nats = drawn.sum(axis=(0, 2))[:, None] / count
            right = ((False if top is None else top) | ~rows.targets).all(axis=1, keepdims=True)
        extra = (greedy and not single) + ("blocks" in abilities(model.denoiser))
        for row, indices in enumerate(members):
            for column, index in enumerate(indices):
                passes = 0 if column else 1 if bound is None else count + extra
                is_greedy, size = greedy and bool(right[row, column]), int(rows.present[row].sum())
                results[index] = Continuation(nats[row, column], is_greedy, passes, passes * size)
    return [results[index] for index in range(len(pairs))]


def likelihoods(model: Model, pairs: Sequence[Pair], **options: Any) -> list[Likelihood]:
    """Returns what `score_continuations` does, and says which results are exact."""
    causal, masked = "next_token" in abilities(model.denoiser), noise(model.denoiser) == "mask"
    sizes = (len(ids) - given for ids, given in pairs)
    return [
        Likelihood(-float(score.nats), causal or (masked and size == 1), size)
        for score, size in zip(score_continuations(model, pairs, **options), sizes, strict=True)
    ]


def pair_rows(pairs: Sequence[Pair], suffix: Sequence[int], width: int) -> Batch:
    tokens, targets = np.full((len(pairs), width), -1), np.zeros((len(pairs), width), bool)
    for row, (ids, given) in enumerate(pairs):
        tokens[row, : len(ids) + len(suffix)] = [*ids, *suffix]
        targets[row, given : len(ids)] = True
    return Batch.of(tokens)._replace(targets=targets)


def _candidate_scores(
    model: Denoiser, bound: Bound, rows: Batch, candidates: Sequence[Sequence[int]], batch_size: int
) -> tuple[Float[np.ndarray, "N K"], Bool[np.ndarray, "N K"]]:
    """Runs `_score_candidates` in batches. A row's candidates are padded to a multiple of four."""
    most, mesh = round_up(max(map(len, candidates)), 4), mesh_of(model)
    padded = np.array([np.resize(each, most) for each in candidates])
    results = [
        _score_candidates(model, bound, *spread((rows.rows(part), padded[part]), mesh))
        for part in _batches(len(padded), fitting_rows(batch_size, mesh))
    ]
    nats, right = (np.concatenate(x)[: len(padded)] for x in zip(*gathered(results), strict=True))
    return nats.astype(np.float64), right


def _batches(count: int, size: int) -> Int[np.ndarray, "_ B"]:
    """Returns the row indices of each batch. The last row is repeated to fill the last batch."""
    return np.minimum(np.arange(round_up(count, size)), count - 1).reshape(-1, size)
