"""The `Rule` base class of sampling methods, and the inputs that its hooks receive.

A rule works on one row (sequence) at a time. The loop maps it over the batch, and only the loop
writes tokens. Shapes use the axis letters that `denoiser.py` defines.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray, Real

from .denoiser import Denoiser, noise
from .settings import Settings


class Row(NamedTuple):
    """The state of one row at the start of a step, as a rule's hooks receive it.

    Most rules need only these:

    - `tokens`: the current tokens, with `mask_id` at the positions that are still masked.
    - `masked` and `written`: the positions that are waiting for a token, and those that have one.
    - `quota`: how many masks to commit on this step in order to finish on schedule.
    - `block_step`, `block_steps` and `last_step`: the progress through the current block.
    - `uniform()` and `keys()`: random numbers and PRNG keys, one per position.

    Arrays of length W cover the window, which is the end of the row that holds all editable
    positions, or only the blocks being decoded (see `Rule.block_span`). Editable positions are
    those that the sampler may write. The other tokens, such as the prompt, are called givens.
    """

    tokens: Int[Array, " W"]
    positions: Int[Array, " W"]
    givens: Int[Array, " L"]  # The fixed tokens, cached blocks included. -1 is no token.
    number: Int[Array, ""]  # The row's index in the batch, for rules with per-row data.
    places: Int[Array, " W"]  # Positions in the whole row, even if the window is one block.
    whole: Int[Array, " P"]  # The whole row when the window was opened. -1 is past its end.
    editable: Bool[Array, " W"]
    block: Bool[Array, " W"]  # The editable positions of the current block.
    masked: Bool[Array, " W"]  # The masks of this block and those before it.
    written: Bool[Array, " W"]  # The unmasked editable positions of those blocks.
    drafted: Bool[Array, ""]  # Whether the row began as a draft, with editable tokens to repair.
    changes: Int[Array, " W"]  # How often any rule has remasked or replaced each token.
    changed: Bool[Array, " W"]  # Whether the previous step remasked or replaced it.
    step: Int[Array, ""]  # Steps so far, in all blocks.
    steps: Int[Array, ""]  # The budget S: the `steps` setting, or the most the rules can need.
    block_step: Int[Array, ""]
    block_steps: Int[Array, ""]  # This block's share of S.
    filling: Bool[Array, ""]  # Whether S is used up, so that this pass fills all remaining masks.
    mask_id: int
    abilities: frozenset[str]  # The model's optional features, which `Denoiser` lists.
    is_stop: Bool[Array, " V"]
    banned: Bool[Array, " V"]
    key: PRNGKeyArray  # Differs by row, step and rule.
    draw: Any = None  # The sampler's `Draw` rule, which has the temperature, top-k and top-p.

    def keys(self) -> Key[Array, " W"]:
        """Returns one PRNG key per position. The keys do not depend on the row's padding."""
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key, self.positions)

    def uniform(self) -> Float[Array, " W"]:
        return jax.vmap(jax.random.uniform)(self.keys())

    def noise(self) -> Int[Array, " W"]:
        """Returns tokens drawn uniformly from those that are not banned."""
        keys = jax.vmap(jax.random.fold_in, (0, None))(self.keys(), 1)
        ranks = jax.vmap(lambda key: jax.random.randint(key, (), 0, (~self.banned).sum()))(keys)
        return nth_allowed(~self.banned, ranks)

    def remasking(self, positions: Bool[Array, " W"]) -> Int[Array, " W"]:
        """Returns the tokens with the mask at `positions`."""
        return jnp.where(positions, self.mask_id, self.tokens)

    def quiet(self, changed: Bool[Array, ""]) -> Bool[Array, ""]:
        """Returns whether the step began without masks and `changed` is false."""
        return ~self.masked.any() & ~changed

    @property
    def last_step(self) -> Bool[Array, ""]:
        return self.block_step >= self.block_steps - 1

    @property
    def quota(self) -> Int[Array, ""]:
        """The masks to commit now: as in LLaDA, an even share per step, the remainder first."""
        share, remainder = jnp.divmod(self.block.sum(), self.block_steps)
        quota = jnp.maximum(share + (self.block_step < remainder), 1)
        return jnp.where(self.last_step, self.masked.sum(), quota)


class Shown(NamedTuple):
    """The model's input for the window, which `Rule.feed` may change.

    Attributes:
        tokens: The token ids that the model sees.
        shift: An offset that is added to their embeddings.
        table: The model's embedding table, if a rule `needs` "embeddings".
    """

    tokens: Int[Array, " W"]
    shift: Float[Array, "W D"] | None = None
    table: Float[Array, "V D"] | None = None


class Probe(NamedTuple):
    """A request for an extra prediction, which `Rule.query` returns.

    If the rule `needs` "shadows", the main pass answers it with shadow slots, which are extra mask
    tokens that no real token attends to. Otherwise the answer costs a second pass.

    Attributes:
        at: The editable positions to predict as if they were masked.
        hidden: The positions whose tokens that prediction must not see.
        needed: Whether the second pass is needed on this step.
    """

    at: Bool[Array, " W"]
    hidden: Bool[Array, " W"]
    needed: Bool[ArrayLike, ""] = True


class Prediction(NamedTuple):
    """The model's prediction for one row's window.

    Attributes:
        logits: The raw logits, with no token banned.
        log_probs: Log-probabilities without temperature, -inf at the mask and other banned tokens.
        proposal: The token that each position takes if it is committed.
        candidates: The masks that may be committed on this step.
    """

    logits: Float[Array, "W V"]
    log_probs: Float[Array, "W V"]
    proposal: Int[Array, " W"]
    candidates: Bool[Array, " W"]

    @property
    def probs(self) -> Float[Array, "W V"]:
        return jnp.exp(self.log_probs)

    @property
    def confidence(self) -> Float[Array, " W"]:
        """The probability of the proposal."""
        return jnp.exp(pick(self.log_probs, self.proposal))

    @property
    def top_prob(self) -> Float[Array, " W"]:
        return jnp.exp(self.log_probs.max(axis=-1))

    @property
    def entropy(self) -> Float[Array, " W"]:
        return jax.scipy.special.entr(self.probs).sum(axis=-1)


class Rule(Settings):
    """Base class of sampling methods. Its fields are its settings, and every hook is optional.

    On each step the model proposes a token for every mask. Most methods implement only `commit`,
    which chooses the masks that take their proposal. This rule commits the `count` most confident:

    >>> from mdlm.sampling import Rule, Sampler, best, setting
    >>> class MostConfident(Rule):
    ...     count: int = setting(2, low=1)
    ...
    ...     def commit(self, state, row, prediction):
    ...         return best(prediction.confidence, prediction.candidates, self.count), state
    >>> sampler = Sampler.of(MostConfident(count=4), temperature=0.5)

    A method that keeps state between steps also implements `init`, and `start` to reset it for each
    block. One that remasks or replaces tokens implements `revise`, `settled` and `extra_steps`.
    Hooks run under `jax.jit` with numeric settings traced, so use `jnp.where` on them, not `if`.

    The other hooks are rarely needed. `wrap`, `init` and `fill` run before the first step. Each
    step runs `start` (if it is a block's first), `feed`, `query`, the model, `steer`, `propose`,
    `commit`, `revise` and `settled`, in that order.
    """

    # Named groups of settings, as in `less:frontier`. The group "" holds this rule's defaults for
    # the shared settings, such as the temperature.
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    # The rule that commits tokens for this one, if no other rule in the sampler commits.
    drafter: ClassVar["Rule | None"] = None
    noise: ClassVar[str | None] = "mask"  # The model's required training noise. None accepts any.
    # "causal", "streaming" or "editing", for a rule with its own loop and no hooks.
    loop: ClassVar[str] = ""
    calls: ClassVar[int] = 1  # How many forward passes each model call costs with this rule.
    replaces: ClassVar[bool] = False  # Whether `revise` writes tokens other than the mask.
    unused: ClassVar[tuple[str, ...]] = ()  # The `Sampler` settings that it does not support.
    repairs: ClassVar[bool] = False  # Whether it can repair a draft that has no masks.
    # Whether its `propose` may change `log_probs`, and not only the proposals and the candidates.
    alters_probabilities: ClassVar[bool] = True

    @property
    def block_span(self) -> int:
        """How many blocks the rule reads and changes, from the current one. 0 is the whole window.

        If every rule of a sampler has a span, `Row` and `Prediction` hold only those blocks, which
        saves time and memory. Per-position state must then be reset in `start`. A subclass does not
        inherit the span.
        """
        return 0

    @property
    def other_loops(self) -> tuple[str, ...]:
        """The loops in which it also works, although they call none of the per-step hooks."""
        return ("causal", "streaming") if self.has("wrap") else ()

    @property
    def needs(self) -> frozenset[str]:
        """The abilities that the `Denoiser` must have."""
        return frozenset()

    @property
    def extra_steps(self) -> Int[ArrayLike, ""]:
        """The most steps that its revisions add, per editable position."""
        return 0

    @property
    def withholds(self) -> Bool[ArrayLike, ""]:
        """Whether a step on which this rule revises a token discards that step's commits."""
        return False

    def accepts(self, denoiser: Denoiser) -> bool:
        """Returns whether the model was trained on the `noise` that the rule removes."""
        return self.noise in (None, noise(denoiser))

    def wrap(self, denoiser: Denoiser) -> Denoiser:
        """Returns the model that the loop calls, for a whole batch. All loops use this hook."""
        return denoiser

    def fill(self, row: Row) -> Int[Array, " W"]:
        """Returns the tokens that replace the masks before the first step."""
        return row.tokens

    def init(self, row: Row) -> Any:
        """Returns the rule's state before the first step, which may be any pytree of arrays."""
        return None

    def start(self, state: Any, row: Row) -> Any:
        """Returns the state with which a block begins."""
        return state

    def feed(self, state: Any, row: Row, shown: Shown) -> Shown:
        """Returns the model's input for this step. The row's own tokens do not change."""
        return shown

    def query(self, state: Any, row: Row) -> Probe | None:
        """Returns a request for an extra prediction, which `revise` receives as `answer`."""
        return None

    def steer(self, row: Row, prediction: Prediction) -> Float[Array, "W V"]:
        """Returns modified logits, which all later hooks see in place of the model's."""
        return prediction.logits

    def propose(self, state: Any, row: Row, prediction: Prediction) -> Prediction:
        """Returns the prediction with different proposals or candidates."""
        return prediction

    def commit(self, state: Any, row: Row, prediction: Prediction) -> tuple[Bool[Array, " W"], Any]:
        """Returns which candidates take their proposal, and the new state."""
        return jnp.zeros_like(row.masked), state

    def revise(
        self,
        state: Any,
        row: Row,
        prediction: Prediction,
        committed: Bool[Array, " W"],
        answer: Any,
    ) -> tuple[Int[Array, " W"], Any]:
        """Returns the tokens, with any of `row.written` remasked or replaced, and the new state.

        `committed` marks this step's commits, and `answer` is the `Prediction` for `query`, if any.
        """
        return row.tokens, state

    def settled(self, state: Any, row: Row, changed: Bool[Array, ""]) -> Bool[Array, ""]:
        """Returns whether the block may end, provided that this step leaves it without masks.

        `changed` says whether any rule asked to revise a token on this step.
        """
        return jnp.bool(True)

    def anchored(self, state: Any, row: Row) -> Bool[Array, " W"]:
        """Returns the written tokens that the rule trusts, which a trace shows as anchored."""
        return jnp.zeros_like(row.masked)

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def has(self, *hooks: str) -> bool:
        """Returns whether the rule overrides any of `hooks`."""
        return any(getattr(type(self), hook) is not getattr(Rule, hook) for hook in hooks)

    @property
    def commits(self) -> bool:
        return bool(self.loop) or self.has("commit")

    @property
    def revises(self) -> bool:
        return self.noise == "uniform" or self.has("revise")

    @property
    def asks(self) -> bool:
        """Whether the rule may need more than a plain forward pass over the row."""
        return self.has("feed", "query")


def pick(values: Float[Array, "W V"], tokens: Int[Array, " W"]) -> Float[Array, " W"]:
    """Returns `values[i, tokens[i]]` for each position i."""
    return jnp.take_along_axis(values, tokens[:, None], axis=-1)[:, 0]


def ranking(score: Real[Array, " W"], among: Bool[Array, " W"]) -> Int[Array, " W"]:
    """Returns the positions by descending score, with those not `among` last. Ties go left."""
    return jnp.lexsort((-score, ~among))


def best(
    score: Real[Array, " W"], among: Bool[Array, " W"], count: Int[ArrayLike, ""] = 1
) -> Bool[Array, " W"]:
    """Selects the `count` positions with the highest score. Ties go to the left.

    Args:
        score: A score for each position.
        among: The positions to choose from. If there are fewer than `count`, all are selected.
        count: How many to select. It may be traced.

    >>> import jax.numpy as jnp
    >>> best(jnp.array([0.9, 0.2, 0.7, 0.5]), jnp.array([False, True, True, True]), 2).tolist()
    [False, False, True, True]
    """
    chosen = jnp.arange(score.size) < count
    return among & jnp.zeros_like(among).at[ranking(score, among)].set(chosen)


def ready_or_quota(ready: Bool[Array, " W"], row: Row, prediction: Prediction) -> Bool[Array, " W"]:
    """Selects the ready candidates, or the most confident quota if none is or on the last step."""
    ready &= prediction.candidates
    fallback = best(prediction.top_prob, prediction.candidates, row.quota)
    return jnp.where(ready.any() & ~row.last_step, ready, fallback)


def nth_allowed(allowed: Bool[Array, " V"], ranks: Int[Array, "*B"]) -> Int[Array, "*B"]:
    """Returns the ids of the allowed tokens with the given zero-based `ranks`."""
    return jnp.searchsorted(jnp.cumsum(allowed), ranks, side="right")
