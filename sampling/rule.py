"""What a sampling rule sees, and the hooks that it may fill in.

A rule sees one row. The loop maps it over the batch, and only the loop writes tokens.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray, Real

from .settings import Settings


class Row(NamedTuple):
    """One row's window, as the step found it."""

    tokens: Int[Array, " W"]
    positions: Int[Array, " W"]
    givens: Int[Array, " L"]  # All that cannot change, cached blocks too. -1 is no token.
    number: Int[Array, ""]  # In the batch, for a rule that holds something for each row.
    places: Int[Array, " W"]  # The positions in the whole row, of which a block may be the window.
    whole: Int[Array, " P"]  # That row by position, as the window found it. -1 lies beyond it.
    editable: Bool[Array, " W"]
    block: Bool[Array, " W"]  # The editable positions of the current block.
    masked: Bool[Array, " W"]  # The masks of this block and those before it.
    written: Bool[Array, " W"]  # Their editable tokens that are visible.
    drafted: Bool[Array, ""]  # The row began as a draft to repair.
    changes: Int[Array, " W"]  # How often any rule has taken back or replaced each token.
    changed: Bool[Array, " W"]  # Whether the step before did.
    step: Int[Array, ""]  # Steps so far, in all blocks.
    steps: Int[Array, ""]  # S: the `steps` setting, or else as many as the rules can need.
    block_step: Int[Array, ""]
    block_steps: Int[Array, ""]  # This block's share of S.
    filling: Bool[Array, ""]  # The step cap is reached, and this pass fills what is left.
    mask_id: int
    abilities: frozenset[str]  # The model's.
    is_stop: Bool[Array, " V"]
    banned: Bool[Array, " V"]
    key: PRNGKeyArray  # Differs by row, step and rule.
    draw: Any = None  # The sampler's `Draw` rule, which has the temperature, top-k and top-p.

    def keys(self) -> Key[Array, " W"]:
        """One key per position, which does not depend on the padding around it."""
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key, self.positions)

    def uniform(self) -> Float[Array, " W"]:
        return jax.vmap(jax.random.uniform)(self.keys())

    def noise(self) -> Int[Array, " W"]:
        """Tokens drawn evenly from those that are not banned."""
        keys = jax.vmap(jax.random.fold_in, (0, None))(self.keys(), 1)
        ranks = jax.vmap(lambda key: jax.random.randint(key, (), 0, (~self.banned).sum()))(keys)
        return nth_allowed(~self.banned, ranks)

    def remasking(self, positions: Bool[Array, " W"]) -> Int[Array, " W"]:
        return jnp.where(positions, self.mask_id, self.tokens)

    def quiet(self, changed: Bool[Array, ""]) -> Bool[Array, ""]:
        """The step began without masks, and changed nothing."""
        return ~self.masked.any() & ~changed

    @property
    def last_step(self) -> Bool[Array, ""]:
        return self.block_step >= self.block_steps - 1

    @property
    def quota(self) -> Int[Array, ""]:
        """LLaDA's even share: the block's masks over its steps, with the remainder first."""
        share, remainder = jnp.divmod(self.block.sum(), self.block_steps)
        quota = jnp.maximum(share + (self.block_step < remainder), 1)
        return jnp.where(self.last_step, self.masked.sum(), quota)


class Shown(NamedTuple):
    """What the model is given in the window: the embeddings of `tokens`, plus `shift`."""

    tokens: Int[Array, " W"]
    shift: Float[Array, "W D"] | None = None
    table: Float[Array, "V D"] | None = None  # For rules that need "embeddings".


class Probe(NamedTuple):
    """Asks what a plain mask would predict `at` some editable positions, blind to `hidden` ones.

    Shadow slots answer a rule that needs "shadows". Otherwise it costs a second pass, if `needed`.
    """

    at: Bool[Array, " W"]
    hidden: Bool[Array, " W"]
    needed: Bool[ArrayLike, ""] = True


class Prediction(NamedTuple):
    """What one pass says about one row's window."""

    logits: Float[Array, "W V"]  # Raw: nothing is banned.
    log_probs: Float[Array, "W V"]  # Untempered, and -inf at the mask and other banned tokens.
    proposal: Int[Array, " W"]
    candidates: Bool[Array, " W"]  # The masks that may take their proposal on this step.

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
    """One method's part in a step. Its fields are its settings, and every hook is optional."""

    # Settings by variant, as in `less:frontier`. Those under "" are the defaults of the shared
    # settings, such as the temperature.
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    # Commits for this rule, unless the stack names another.
    drafter: ClassVar["Rule | None"] = None
    noise: ClassVar[str | None] = "mask"  # What the model must be trained on. None takes any.
    loop: ClassVar[str] = ""  # Or it has no hooks, and names a loop of its own: causal or editing.
    calls: ClassVar[int] = 1  # What it makes of each model call.
    replaces: ClassVar[bool] = False  # Whether it revises by other tokens than the mask.
    unused: ClassVar[tuple[str, ...]] = ()  # The settings of a `Sampler` that it cannot follow.
    repairs: ClassVar[bool] = False  # Whether it can mend a draft that has no masks.
    # Whether its `propose` may change `log_probs`, and not only the proposals and the candidates.
    alters_probabilities: ClassVar[bool] = True

    @property
    def block_span(self) -> int:
        """How many blocks it reads and changes, from the current one on. 0 is the whole window.

        If every rule of a stack has a span, the `Row` and the `Prediction` hold only those blocks,
        which saves time and memory. A state by position must then be reset in `start`. A subclass
        does not inherit the span.
        """
        return 0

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
        """Whether a step on which it takes a token back commits nothing."""
        return False

    def wrap(self, denoiser: Any) -> Any:
        """The model as the loop calls it, for a whole batch. Every loop has this hook."""
        return denoiser

    def fill(self, row: Row) -> Int[Array, " W"]:
        """The tokens that stand in for the masks before the first step."""
        return row.tokens

    def init(self, row: Row) -> Any:
        """The rule's state before the first step: any pytree of arrays."""
        return None

    def start(self, state: Any, row: Row) -> Any:
        """The state with which a block begins."""
        return state

    def feed(self, state: Any, row: Row, shown: Shown) -> Shown:
        """Changes what the model sees. The canvas stays as it is."""
        return shown

    def query(self, state: Any, row: Row) -> Probe | None:
        """A question for the model, whose answer goes to `revise`."""
        return None

    def steer(self, row: Row, prediction: Prediction) -> Float[Array, "W V"]:
        """Other logits, which all the later hooks take for the model's."""
        return prediction.logits

    def propose(self, state: Any, row: Row, prediction: Prediction) -> Prediction:
        """Changes which token each position would take, or which positions are candidates."""
        return prediction

    def commit(self, state: Any, row: Row, prediction: Prediction) -> tuple[Bool[Array, " W"], Any]:
        """The candidates that take their proposal, and the new state."""
        return jnp.zeros_like(row.masked), state

    def revise(
        self,
        state: Any,
        row: Row,
        prediction: Prediction,
        committed: Bool[Array, " W"],
        answer: Any,
    ) -> tuple[Int[Array, " W"], Any]:
        """The tokens, with a mask or a replacement at any `row.written`, and the new state."""
        return row.tokens, state

    def settled(self, state: Any, row: Row, changed: Bool[Array, ""]) -> Bool[Array, ""]:
        """Whether the block may end, if this step leaves it without masks."""
        return jnp.bool(True)

    def anchored(self, state: Any, row: Row) -> Bool[Array, " W"]:
        """The written tokens that it trusts, for a trace to show."""
        return jnp.zeros_like(row.masked)

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def has(self, *hooks: str) -> bool:
        """Whether it fills in any of them."""
        return any(getattr(type(self), hook) is not getattr(Rule, hook) for hook in hooks)

    @property
    def commits(self) -> bool:
        return bool(self.loop) or self.has("commit")

    @property
    def revises(self) -> bool:
        return self.noise == "uniform" or self.has("revise")

    @property
    def asks(self) -> bool:
        """Whether a plain pass over the canvas may not be enough for it."""
        return self.has("feed", "query")


def pick(values: Float[Array, "W V"], tokens: Int[Array, " W"]) -> Float[Array, " W"]:
    """Each position's value of its own token."""
    return jnp.take_along_axis(values, tokens[:, None], axis=-1)[:, 0]


def ranking(score: Real[Array, " W"], among: Bool[Array, " W"]) -> Int[Array, " W"]:
    """The positions by falling score, with those not `among` last. Ties go to the left."""
    return jnp.lexsort((-score, ~among))


def best(
    score: Real[Array, " W"], among: Bool[Array, " W"], count: Int[ArrayLike, ""] = 1
) -> Bool[Array, " W"]:
    """The `count` positions of highest score."""
    chosen = jnp.arange(score.size) < count
    return among & jnp.zeros_like(among).at[ranking(score, among)].set(chosen)


def ready_or_quota(ready: Bool[Array, " W"], row: Row, prediction: Prediction) -> Bool[Array, " W"]:
    """The ready candidates. If there is none, or the steps run out, the surest quota instead."""
    ready &= prediction.candidates
    fallback = best(prediction.top_prob, prediction.candidates, row.quota)
    return jnp.where(ready.any() & ~row.last_step, ready, fallback)


def nth_allowed(allowed: Bool[Array, " V"], ranks: Int[Array, "*B"]) -> Int[Array, "*B"]:
    """The token that has so many allowed ones before it."""
    return jnp.searchsorted(jnp.cumsum(allowed), ranks, side="right")
