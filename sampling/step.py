"""One decoding step of one row: builds its `Row`, calls the rules' hooks, and writes tokens."""

import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .calls import Canvas
from .denoiser import Query
from .draw import log_probabilities
from .focus import Focus
from .requests import Requests
from .rule import Prediction, Probe, Row, Shown
from .sampler import Sampler
from .stops import Stops
from .top import argmax


class Hook(enum.IntEnum):
    """Hook ids that are folded into the PRNG keys. Changing them would change the samples."""

    START = 0
    PROPOSE = 1
    COMMIT = 2
    FEED = 3
    REVISE = 4
    FILL = 5


class RowContext(NamedTuple):
    """The information about the whole row that a canvas needs when it is only one block."""

    givens: Int[Array, " C"]  # -1 is no token.
    stop_state: Int[Array, ""]
    steps: Int[Array, ""]  # The step budget, used in place of the sampler's.
    places: Int[Array, " W"]  # This field and the next are explained in `Row`.
    whole: Int[Array, " P"]


class RowState(NamedTuple):
    """One row of the loop's carry."""

    canvas: Canvas
    row_context: RowContext
    request: Requests
    states: tuple[Any, ...]  # One per rule.
    drafted: Bool[Array, ""]
    changes: Int[Array, " W"]
    changed: Bool[Array, " W"]
    step: Int[Array, ""]
    block: Int[Array, ""]
    block_step: Int[Array, ""]
    passes: Int[Array, ""]
    positions: Int[Array, ""]
    capped: Bool[Array, ""]
    done: Bool[Array, ""]


class Decision(NamedTuple):
    """The outcome of the rules' hooks on one step."""

    tokens: Int[Array, " S"]  # The new tokens of the slots in focus.
    states: tuple[Any, ...]
    agreed: Bool[Array, ""]  # Whether all rules would let the block end.


class RowStepper(NamedTuple):
    sampler: Sampler
    stops: Stops
    banned: Bool[Array, " V"]
    mask_id: int
    abilities: frozenset[str]
    table: Float[Array, "V D"] | None  # Only if a rule needs it.
    block_slots: int = 0  # The slots per block if the rules see only their blocks, or else 0.

    def for_row(self, request: Requests) -> "RowStepper":
        """Returns the stepper with one row's own settings."""
        sampler = self.sampler.overridden(request.settings)
        return self._replace(sampler=sampler, stops=self.stops.of_row(request))

    def begin(self, canvas: Canvas, row_context: RowContext, request: Requests) -> RowState:
        editable, zero = canvas.editable, jnp.int32(0)
        progress = RowState(
            canvas=canvas,
            row_context=row_context,
            request=request,
            states=(),
            drafted=(editable & (canvas.tokens[-editable.size :] != self.mask_id)).any(),
            changes=jnp.zeros(editable.shape, jnp.int32),
            changed=jnp.zeros_like(editable),
            **dict.fromkeys(["step", "block", "block_step", "passes", "positions"], zero),
            capped=jnp.bool(False),
            done=~editable.any(),
        )
        row = self.view(progress)
        seen = self.focus(progress).narrowed(row)
        progress = progress._replace(states=tuple(rule.init(seen) for rule in self.sampler.rules))
        tokens = row.tokens
        for rule, _, seen in self.each_rule(progress, Hook.FILL, row):
            tokens = jnp.where(editable & (tokens == self.mask_id), rule.fill(seen), tokens)
        return progress._replace(canvas=_written(canvas, tokens))

    def focus(self, progress: RowState) -> Focus:
        if not self.block_slots:
            return Focus()
        sizes = jnp.asarray(self.sampler.block_size), self.block_slots, self.sampler.block_span
        return Focus.on_blocks(progress.canvas.editable, progress.block, *sizes)

    def view(self, progress: RowState) -> Row:
        """Returns the `Row` of the whole window."""
        whole, present, editable = progress.canvas
        tokens, size = whole[-editable.size :], jnp.maximum(editable.sum(), 1)
        around = progress.row_context
        steps = jnp.where(around.steps > 0, around.steps, self.sampler.most_steps(size))
        givens = jnp.where(present.at[-editable.size :].min(~editable), whole, -1)
        block_size = jnp.where(self.sampler.block_size > 0, self.sampler.block_size, size)
        blocks = (jnp.cumsum(editable) - 1) // block_size
        reached = editable & (blocks <= progress.block)
        # Blocks share the steps in proportion to their length, so sizes need not divide evenly.
        edges = jnp.minimum((progress.block + jnp.arange(2)) * block_size, size)
        first, last = portion(steps, edges, size)
        return Row(
            tokens=tokens,
            positions=Query.of(whole[None], present[None]).positions[0, -editable.size :],
            givens=jnp.concatenate([around.givens, givens]),
            number=progress.request.numbers,
            places=around.places,
            whole=around.whole,
            editable=editable,
            block=editable & (blocks == progress.block),
            masked=reached & (tokens == self.mask_id),
            written=reached & (tokens != self.mask_id),
            drafted=progress.drafted,
            changes=progress.changes,
            changed=progress.changed,
            step=progress.step,
            steps=steps,
            block_step=progress.block_step,
            block_steps=jnp.maximum(last - first, 1),
            filling=progress.step >= steps,
            mask_id=self.mask_id,
            abilities=self.abilities,
            is_stop=self.stops.is_stop,
            banned=self.banned,
            key=jax.random.fold_in(progress.request.keys, progress.step),
            draw=self.sampler.draw,
        )

    def each_rule(self, progress: RowState, hook: Hook, row: Row) -> list[tuple[Any, Any, Row]]:
        """Returns each rule, its state, and the row with a key unique to that rule and hook."""
        rules = self.sampler.rules
        keys = jax.random.split(jax.random.fold_in(row.key, hook.value), len(rules))
        rows = [row._replace(key=key) for key in keys]
        return list(zip(rules, progress.states, rows, strict=True))

    def ask(self, progress: RowState) -> tuple[RowState, Shown, list[Probe | None]]:
        """Runs the hooks that precede the model call: `start`, `feed` and `query`."""
        window, focus = self.view(progress), self.focus(progress)
        row, width = focus.narrowed(window), window.tokens.size
        states = tuple(
            select(row.block_step == 0, rule.start(state, seen), state)
            for rule, state, seen in self.each_rule(progress, Hook.START, row)
        )
        progress = progress._replace(states=states)
        shown = Shown(row.tokens, table=self.table)
        rules, probes = self.each_rule(progress, Hook.FEED, row), []
        # Tokens are chosen before their embeddings are altered, whatever the stack's order.
        for rule, state, seen in sorted(rules, key=lambda each: "embeddings" in each[0].needs):
            shown = rule.feed(state, seen, shown)
        for rule, state, seen in rules:
            if probe := rule.query(state, seen):
                at, hidden = focus.spread(probe.at, width), focus.spread(probe.hidden, width)
                probe = Probe(at, hidden, probe.needed & ~progress.done & ~row.filling)
            probes.append(probe)
        shift = None if shown.shift is None else focus.spread(shown.shift, width)
        return progress, Shown(focus.put(shown.tokens, window.tokens), shift), probes

    def decide(
        self,
        progress: RowState,
        logits: Float[Array, "S V"],
        probed: list[Float[Array, "S V"] | None],
    ) -> tuple[Decision, Prediction]:
        """Runs the remaining hooks on the focus. Returns the decision and the final prediction."""
        row, states = self.focus(progress).narrowed(self.view(progress)), list(progress.states)
        prediction = self.predict(row, logits)
        for rule, state, seen in self.each_rule(progress, Hook.PROPOSE, row):
            prediction = rule.propose(state, seen, prediction)
        index = [rule.commits for rule in self.sampler.rules].index(True)
        rule, state, seen = self.each_rule(progress, Hook.COMMIT, row)[index]
        commit, states[index] = rule.commit(state, seen, prediction)
        masks = row.editable & (row.tokens == self.mask_id)
        commit = jnp.where(row.filling, masks, commit & prediction.candidates)
        tokens = jnp.where(commit, prediction.proposal, row.tokens)

        # No token is revised once the block has no step left in which to refill it.
        revisable, any_doubted = ~row.last_step & ~row.filling, jnp.bool(False)
        for index, (rule, _, seen) in enumerate(self.each_rule(progress, Hook.REVISE, row)):
            answered = probed[index]
            answer = None if answered is None else self.predict(row, answered)
            wanted, states[index] = rule.revise(states[index], seen, prediction, commit, answer)
            doubted = row.written & (wanted != row.tokens)
            tokens = jnp.where(revisable & doubted & (tokens != self.mask_id), wanted, tokens)
            # The step's commits were conditioned on the doubted tokens, so a rule may drop them.
            withheld = revisable & doubted.any() & rule.withholds
            tokens = jnp.where(withheld & commit, row.tokens, tokens)
            any_doubted |= doubted.any()

        votes = [
            rule.settled(state, row, any_doubted)
            for rule, state in zip(self.sampler.rules, states, strict=True)
        ]
        return Decision(tokens, tuple(states), jnp.array(votes).all()), prediction

    def advance(
        self, progress: RowState, decision: Decision, greedy: Int[Array, " W"] | None
    ) -> RowState:
        """Writes the decision. At the step cap, the masks out of focus take `greedy` tokens."""
        row, agreed = self.view(progress), decision.agreed
        tokens = self.focus(progress).put(decision.tokens, row.tokens)
        if greedy is not None:
            tokens = jnp.where(
                row.filling & row.editable & (tokens == self.mask_id), greedy, tokens
            )
        changed = row.written & (tokens != row.tokens)
        masks = row.editable & (tokens == self.mask_id)
        reached = row.masked | row.written
        out_of_steps = row.last_step | (row.step + 1 >= row.steps)
        settled = ~(masks & reached).any() & (agreed | out_of_steps)
        # If rules can revise, a stop counts only once its block has ended.
        readable = row.editable & (jnp.cumsum(masks) == 0)
        stopped = self.stops.reached(tokens, readable, progress.row_context.stop_state)[-1]
        stopped &= settled | (not self.sampler.revises)
        return progress._replace(
            canvas=_written(progress.canvas, tokens),
            states=decision.states,
            changes=progress.changes + changed,
            changed=changed,
            step=progress.step + 1,
            block=progress.block + settled,
            block_step=jnp.where(settled, 0, progress.block_step + 1),
            capped=progress.capped | row.filling | (settled & ~agreed),
            done=row.filling | stopped | (settled & (reached == row.editable).all()),
        )

    def predict(self, row: Row, logits: Float[Array, "W V"]) -> Prediction:
        prediction = self._read(row, logits)
        for rule in self.sampler.rules:
            if rule.has("steer"):
                prediction = self._read(row, rule.steer(row, prediction))
        return prediction

    def _read(self, row: Row, logits: Float[Array, "W V"]) -> Prediction:
        log_probs = log_probabilities(logits, self.banned)
        proposal = argmax(log_probs)
        return Prediction(logits.astype(jnp.float32), log_probs, proposal, candidates=row.masked)

    def anchored(self, progress: RowState) -> Bool[Array, " W"]:
        """Returns the anchored tokens. If any rule has anchors, finished blocks count too."""
        window, focus = self.view(progress), self.focus(progress)
        rules = self.each_rule(progress, Hook.START, focus.narrowed(window))
        anchored = jnp.array([rule.anchored(state, row) for rule, state, row in rules]).any(axis=0)
        anchors = any(rule.has("anchored") for rule in self.sampler.rules)
        return focus.put(anchored, window.written & anchors)


def ceil_div(a: Int[Array, "..."], b: Int[ArrayLike, "..."]) -> Int[Array, "..."]:
    return -(-a // b)


def portion(
    total: Int[Array, "..."], part: Int[Array, "..."], whole: Int[Array, "..."]
) -> Int[Array, "..."]:
    """Returns ceil(total * part / whole), avoiding that product, which could overflow."""
    return total // whole * part + ceil_div(total % whole * part, whole)


def _written(canvas: Canvas, window: Int[Array, " W"]) -> Canvas:
    return canvas._replace(tokens=canvas.tokens.at[-window.size :].set(window))


def select(condition: Bool[Array, ""], on_true: Any, on_false: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), on_true, on_false)
