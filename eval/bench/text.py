"""Benchmark cases on text: sampling against a peer, sampler overhead, and an 8B model's speed."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mdlm.eval.bench import limits
from mdlm.eval.bench.setup import Setup, random_model, writer
from mdlm.eval.bench.timing import Disagreement, Result, race, same_rows, unchecked
from mdlm.inference.generation import make_sampler
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.prompts import Template, to_canvas
from mdlm.inference.results import Generation
from mdlm.inference.templates import longest_row
from mdlm.sampling import Query
from mdlm.sampling.denoiser import Shadows

MODERNBERT, SMOLLM2 = "hf:answerdotai/ModernBERT-base", "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
# 5.5M parameters: heads of 64, an MLP of three times the width, and 4,096 tokens.
SMALL = {"model.width": 256, "model.layers": 4, "model.heads": 4, "model.mlp_width": 768}


def sampling_small(setup: Setup) -> Result:
    return _refined(setup, random_model(setup.recipe("text", SMALL), 4096), {})


def sampling(setup: Setup) -> Result:
    """Times a large model at several tokens per pass. At one, a CPU would take half an hour."""
    return _refined(setup, setup.model(MODERNBERT), {1: 8, 16: 4})


def _refined(setup: Setup, model: LanguageModel, passes: Mapping[int, int]) -> Result:
    from mdlm.eval.bench import peers

    peer, block, races = peers.Peer.sampling(model), setup.block_of(model), []
    for rows in setup.batches:
        templates, steps = setup.prompts(model, rows, block), min(passes.get(rows, block), block)
        ours = writer(model, templates, "confidence", steps=steps, order="confidence")
        prompts, mask_id = [x.tokens[: x.context] for x in templates], model.tokenizer.mask_id
        theirs = peers.refining(peer, prompts, mask_id, block, steps, setup.compiled)
        check = functools.partial(_same_tokens, model, templates, peer.exact)
        label, work = f"batch {rows}, {steps} passes", (rows * block, "tokens")
        timed = race(label, ours, theirs, check, work=work, repeats=setup.repeats)
        positions = sum(len(x.tokens) for x in templates)
        races.append(limits.of_passes(timed, model, steps * positions, steps * rows * block))
    return {"checkpoint": model.origin, "peer": peer.about, "races": races}


def ar(setup: Setup) -> Result:
    from mdlm.eval.bench import peers

    model = setup.model(SMOLLM2)
    peer, tokens = peers.Peer.sampling(model), setup.block_of(model)
    tokens *= 2 if model.config.data.length >= 4 * tokens else 1
    (row,) = setup.prompts(model, 1, tokens)
    ours = writer(model, [row], "ar")
    theirs = peers.generating(peer, row.tokens[: row.context], tokens, setup.compiled)
    check = functools.partial(_same_tokens, model, [row], peer.exact)
    timed = race("batch 1", ours, theirs, check, work=(tokens, "tokens"), repeats=setup.repeats)
    timed = limits.of_bandwidth(timed, model, tokens)
    return {"checkpoint": model.origin, "peer": peer.about, "races": [timed]}


def _same_tokens(
    model: LanguageModel,
    templates: Sequence[Template],
    exact: bool,
    ours: Sequence[Generation],
    theirs: tuple[Sequence[Sequence[int]], int],
) -> Result:
    """Checks that both sides did equal work and, in exact arithmetic, mostly wrote equal text.

    With rounding, one near tie changes the rest of a row, so only the logits must agree.
    """
    rows, passes = theirs
    if {(x.tokens, x.passes) for x in ours} != {(len(row), passes) for row in rows}:
        raise Disagreement(f"the peer's tokens or its {passes} passes are not as many as ours")
    texts = [x.render(row, model.tokenizer) for x, row in zip(templates, rows, strict=True)]
    return same_rows([x.text for x in ours], texts, 0.9 * exact)


def overhead(setup: Setup) -> Result:
    model = setup.model(MODERNBERT)
    block, races, figures = setup.block_of(model), [], {}
    templates = setup.prompts(model, 1, block)
    canvas = to_canvas(templates, 1, longest_row(model.description), model.tokenizer.mask_id)
    for name in ("less", "asrd"):
        ours = writer(model, templates, name, steps=max(block // 2, 1))
        query, last = Query.of(canvas.tokens, canvas.present), canvas.editable.shape[1]
        if make_sampler(model, name, {}).shadowing is not None:
            query, last = _shadowed(model, query, last), 2 * last
        passes = ours()[0].passes
        bare = functools.partial(_passes, model.denoiser, query, last, passes)
        sides = {"bare passes": lambda bare=bare: jax.block_until_ready(bare())}
        work = passes, "passes"
        races.append(race(name, ours, sides, unchecked, work=work, repeats=setup.repeats))
        figures[f"{name}_overhead"] = 1 - races[-1]["ratio"]
    return {"checkpoint": model.origin, "races": races, "figures": figures}


def _shadowed(model: LanguageModel, query: Query, window: int) -> Query:
    used = jnp.ones((1, window), bool)
    twins = query.tokens[:, -window:], query.positions[:, -window:]
    return query.followed_by(Query(*twins, ~used, shadows=Shadows(used, used)), model.denoiser)


@jax.jit(static_argnames="last")
def _passes(denoiser: Any, query: Query, last: int, count: Any) -> Float[Array, "B W V"]:
    """Runs `count` bare passes. Each depends on the last, so that XLA cannot hoist or drop it."""

    def again(_: Any, logits: Float[Array, "B W V"]) -> Float[Array, "B W V"]:
        return denoiser(query._replace(tokens=query.tokens + jnp.isnan(logits[:, :1, 0])), last)

    like = jax.eval_shape(lambda: denoiser(query, last))
    return jax.lax.fori_loop(0, count, again, jnp.zeros(like.shape, like.dtype))


def stream(setup: Setup) -> Result:
    """Times an 8B model on one prompt. As in `text:encdec`, a quarter of the layers decode."""
    fields = {"size": "8b", "model.decoder_layers": 8, "model.block_size": setup.block}
    model = random_model(setup.recipe("text:encdec", fields | {"data.length": 2048}), 128_000)
    tokens = 16 * setup.block
    ours = writer(model, setup.prompts(model, 1, tokens), "confidence", steps=tokens // 4)
    label, work = "4 tokens a denoising pass", (tokens, "tokens")
    timed = race(label, ours, {}, unchecked, work=work, repeats=setup.repeats)
    figures = {"tokens_per_second": timed["sides"]["mdlm"]["per_second"]}
    return {"races": [timed], "figures": figures | {"tokens_per_pass": tokens / ours()[0].passes}}
