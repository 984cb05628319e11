"""The one sampling loop."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray

from .denoiser import Denoiser, Query
from .rule import Prediction, Row
from .sampler import Sampler
from .stops import Stops


class Canvas(NamedTuple):
    """Rows to complete. Only the last W slots can be editable, and only they get logits."""

    tokens: Int[Array, "B L"]  # The mask id where a token is wanted.
    present: Bool[Array, "B L"]  # False at padding, which may lie anywhere.
    editable: Bool[Array, "B W"]


class Decoded(NamedTuple):
    tokens: Int[Array, "B W"]  # Editable slots after a stop repeat the token that completed it.
    kept: Bool[Array, "B W"]  # The editable slots up to and including that token.
    stopped: Bool[Array, " B"]
    capped: Bool[Array, " B"]  # The steps ran out, and one extra pass filled the rest.
    passes: Int[Array, " B"]
    positions: Int[Array, " B"]  # Token positions computed for the row, padding aside.


class Progress(NamedTuple):
    """The loop's carry. Each field has a leading batch axis outside `_Program`."""

    canvas: Canvas
    key: Key[Array, "*B"]
    states: tuple[Any, ...]  # One per rule.
    step: Int[Array, "*B"]
    block: Int[Array, "*B"]
    block_step: Int[Array, "*B"]
    capped: Bool[Array, "*B"]
    done: Bool[Array, "*B"]


@jax.jit
def decode(
    denoiser: Denoiser,
    sampler: Sampler,
    canvas: Canvas,
    keys: Key[Array, " B"],
    stops: Stops,
    banned: Bool[Array, " V"],
) -> Decoded:
    """Fills the canvas, with one key per row. Neither `banned` tokens nor the mask are written.

    Each row keeps its own block, counters and rule states, and is frozen once done, so its result
    does not depend on the rest of the batch.
    """
    window = canvas.editable.shape[1]
    mask_id = denoiser.mask_id
    program = _Program(sampler, stops, banned.at[mask_id].set(True), mask_id)

    def step(progress: Progress) -> Progress:
        query = Query.of(progress.canvas.tokens, progress.canvas.present)
        return jax.vmap(program.step)(progress, denoiser(query, window))

    progress = jax.vmap(program.begin)(canvas, keys)
    progress = jax.lax.while_loop(lambda progress: ~progress.done.all(), step, progress)
    return jax.vmap(program.finish)(progress)


class _Program(NamedTuple):
    """The life of a single row."""

    sampler: Sampler
    stops: Stops
    banned: Bool[Array, " V"]
    mask_id: int

    def begin(self, canvas: Canvas, key: PRNGKeyArray) -> Progress:
        zero = jnp.int32(0)
        progress = Progress(
            canvas, key, (), zero, zero, zero, capped=jnp.bool(False), done=~canvas.editable.any()
        )
        row = self.view(progress)
        return progress._replace(states=tuple(rule.init(row) for rule in self.sampler.rules))

    def view(self, progress: Progress) -> Row:
        tokens, present, editable = progress.canvas
        size = jnp.maximum(editable.sum(), 1)
        steps = jnp.where(self.sampler.steps > 0, self.sampler.steps, size)
        block_size = jnp.where(self.sampler.block_size > 0, self.sampler.block_size, size)
        block = editable & ((jnp.cumsum(editable) - 1) // block_size == progress.block)
        # Blocks share the steps in proportion to their length, so nothing has to divide.
        edges = jnp.minimum((progress.block + jnp.arange(2)) * block_size, size)
        first, last = steps // size * edges - (-(steps % size) * edges // size)
        return Row(
            tokens=tokens[-editable.size :],
            positions=Query.of(tokens[None], present[None]).positions[0, -editable.size :],
            editable=editable,
            block=block,
            masked=block & (tokens[-editable.size :] == self.mask_id),
            step=progress.step,
            steps=steps,
            block_step=progress.block_step,
            block_steps=jnp.maximum(last - first, 1),
            filling=progress.step >= steps,
            is_stop=self.stops.is_stop,
            key=jax.random.fold_in(progress.key, progress.step),
        )

    def views(self, row: Row, hook: int) -> list[Row]:
        """The row for each rule, with a key that no other rule or hook gets."""
        keys = jax.random.split(jax.random.fold_in(row.key, hook), len(self.sampler.rules))
        return [row._replace(key=key) for key in keys]

    def step(self, progress: Progress, logits: Float[Array, "W V"]) -> Progress:
        row = self.view(progress)
        rules = self.sampler.rules
        states = [
            _select(row.block_step == 0, rule.start(state, seen), state)
            for rule, state, seen in zip(rules, progress.states, self.views(row, 0), strict=True)
        ]
        prediction = self.predict(row, logits)
        for rule, seen in zip(rules, self.views(row, 1), strict=True):
            prediction = rule.propose(seen, prediction)
        i = [rule.commits for rule in rules].index(True)
        commit, states[i] = rules[i].commit(states[i], self.views(row, 2)[i], prediction)

        masks = row.editable & (row.tokens == self.mask_id)
        commit = jnp.where(row.filling, masks, commit & prediction.candidates)
        tokens = jnp.where(commit, prediction.proposal, row.tokens)

        masks &= ~commit
        settled = ~(masks & row.block).any()
        canvas = progress.canvas
        advanced = progress._replace(
            canvas=canvas._replace(tokens=canvas.tokens.at[-tokens.size :].set(tokens)),
            states=tuple(states),
            step=progress.step + 1,
            block=progress.block + settled,
            block_step=jnp.where(settled, 0, progress.block_step + 1),
            capped=row.filling,
            done=~masks.any() | self.stop_reached(tokens, row.editable)[-1],
        )
        return _select(progress.done, progress, advanced)

    def predict(self, row: Row, logits: Float[Array, "W V"]) -> Prediction:
        logits = logits.astype(jnp.float32)
        # Finite, so that a broken model still cannot make a banned token the best one.
        allowed = jnp.nan_to_num(logits, nan=-1e30, neginf=-1e30, posinf=1e30)
        log_probs = jax.nn.log_softmax(jnp.where(self.banned[None], -jnp.inf, allowed))
        return Prediction(logits, log_probs, log_probs.argmax(axis=-1), candidates=row.masked)

    def stop_reached(
        self, tokens: Int[Array, " W"], editable: Bool[Array, " W"]
    ) -> Bool[Array, " W"]:
        """A stop counts if it was generated, and no mask lies before it."""
        unbroken = jnp.cumsum(editable & (tokens == self.mask_id)) == 0
        return self.stops.reached(tokens, editable & unbroken)

    def finish(self, progress: Progress) -> Decoded:
        row = self.view(progress)
        reached = self.stop_reached(row.tokens, row.editable)
        after = row.editable & (jnp.cumsum(reached) > 1)
        return Decoded(
            tokens=jnp.where(after, row.tokens[reached.argmax()], row.tokens),
            kept=row.editable & ~after,
            stopped=reached[-1],
            capped=progress.capped,
            passes=progress.step,
            positions=progress.step * progress.canvas.present.sum(),
        )


def _select(condition: Bool[Array, ""], on_true: Any, on_false: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), on_true, on_false)
