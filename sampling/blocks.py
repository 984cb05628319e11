"""Block-by-block decoding: an outer loop over blocks, around the denoising steps of each."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .calls import Canvas
from .contexts import ApproximateContext, BlockWindow, CachedContext, UncachedContext
from .denoiser import BlockDenoiser, Query, Routed
from .denoising import Denoising, DenoisingState
from .requests import Requests
from .results import FinalTokens, Frame, Result
from .rows import Rows, run, take
from .step import RowStepper, ceil_div, portion

_GIVENS = 256  # How many tokens before a block the rules see in `Row.givens`.


class Block(NamedTuple):
    rows: Rows
    view: BlockWindow
    steps: DenoisingState


class Blockwise(NamedTuple):
    """The block loop. All rows move to their next block together, each at its own position."""

    denoising: Denoising

    @property
    def context(self) -> ApproximateContext | UncachedContext | CachedContext:
        denoiser, sampler = cast(BlockDenoiser, self.denoising.denoiser), self.denoising.sampler
        if sampler.approximate:
            return ApproximateContext(denoiser, sampler)
        return UncachedContext(denoiser) if sampler.cache == "off" else CachedContext(denoiser)

    def begin(self, canvas: Canvas, requests: Requests) -> Rows:
        return self.context.begin(Rows.of(canvas, requests))

    def advance(self, rows: Rows) -> Rows:
        block = self.open(rows)
        steps = jax.lax.while_loop(
            lambda steps: ~steps.rows.done.all(),
            lambda steps: self.step(block._replace(steps=steps))[0],
            block.steps,
        )
        return self.close(block._replace(steps=steps))

    def open(self, rows: Rows) -> Block:
        """Starts the next block, which is denoised as a canvas of its own."""
        rows, view = self.context.open(rows)
        tokens, _, present, *_ = rows.query(view.positions)
        editable = take(rows.editable, view.positions, False) & ~rows.counters.done[:, None]
        start = view.positions[:, 0]
        givens = take(rows.tokens, run(start - _GIVENS, _GIVENS), -1)
        around = rows.around(view.positions, givens, self.share(rows, editable))
        rows = rows._replace(allotted=rows.allotted + around.steps)
        requests = rows.requests._replace(
            keys=jax.vmap(jax.random.fold_in)(rows.requests.keys, start)
        )
        canvas = Canvas(tokens, present, editable)
        record = rows.record.emptied(tokens.shape[1])
        state = self.denoising.begin(canvas, requests, around)
        return Block(rows, view, state._replace(record=record))

    def share(self, rows: Rows, block: Bool[Array, "B n"]) -> Int[Array, " B"]:
        """Returns the block's share of the steps left, by length. Every block gets at least 1."""
        steps = self.denoising.sampler.overridden(rows.requests.settings).steps
        count = block.sum(axis=1)
        left, size = steps - rows.allotted, jnp.maximum(rows.unfinished, 1)
        share, later_blocks = portion(left, count, size), ceil_div(size - count, block.shape[1])
        return jnp.maximum(jnp.minimum(share, left - later_blocks), 1) * (count > 0) * (steps > 0)

    def step(self, block: Block) -> tuple[DenoisingState, Float[Array, "B n"]]:
        rows, view, steps = block

        def route(query: Query, last: int) -> Float[Array, "B W *D"]:
            query = query._replace(positions=take(view.positions, query.positions, 0))
            if view.first is None:
                return self.context.call(rows, query, last)
            begun = steps.rows.step.any()
            return jax.lax.cond(
                begun, lambda: self.context.call(rows, query, last), lambda: view.first
            )

        routed = Routed(self.denoising.denoiser, route, self.denoising.sampler.approximate)
        return self.denoising._replace(denoiser=routed).step(steps)

    def close(self, block: Block) -> Rows:
        return self.context.close(self.merged(block), block.view)

    def merged(self, block: Block) -> Rows:
        """Returns the rows with the block's current tokens written and its cost counted."""
        rows, view, steps = block
        counters, tokens = steps.counters, steps.rows.canvas.tokens
        made, own = counters.passes, counters.positions
        if view.first is not None:  # The first step reused the logits of `open`.
            made = jnp.maximum(made - 1, 0)
            own = made * steps.rows.canvas.present.sum(axis=1)
        rows = rows.counting(made * view.calls, own + made * view.extra)
        rows = rows._replace(
            counters=rows.counters._replace(capped=rows.counters.capped | counters.capped)
        )
        end = view.positions[:, -1] + 1
        rows = rows.written(view.positions, tokens, steps.record, end, self.denoising.stops)
        return rows._replace(step=rows.step + steps.rows.step)

    def finish(self, rows: Rows) -> Result:
        return rows.result(self.denoising.stops, self.denoising.sampler.calls)

    def finalized(self, before: Rows, after: Rows) -> FinalTokens:
        size = (
            self.denoising.sampler.cached_block
            or cast(BlockDenoiser, self.denoising.denoiser).block_size
        )
        return after.finalized(run(before.finished, size), after.finished)

    def frames(self, rows: Rows) -> Iterator[Frame]:
        while not rows.counters.done.all():
            block = jax.jit(Blockwise.open)(self, rows)
            while not block.steps.rows.done.all():
                block, frame = self._frame(block)
                yield frame
            rows = jax.jit(Blockwise.close)(self, block)

    @jax.jit
    def _frame(self, block: Block) -> tuple[Block, Frame]:
        steps, confidence = self.step(block)
        block = block._replace(steps=steps)
        rows = self.merged(block)
        rows = rows._replace(
            counters=rows.counters._replace(done=rows.counters.done & steps.rows.done)
        )
        same = rows.window[..., None] == block.view.positions[:, None]
        slot = jnp.where(same.any(axis=-1), same.argmax(axis=-1), -1)
        anchored = take(self.denoising.each_row(RowStepper.anchored, steps.rows), slot, False)
        frame = Frame(
            self.finish(rows).decoded, take(confidence, slot, jnp.nan), anchored | block.rows.final
        )
        return block, frame
