"""Exact denoisers, and short ways to run the loop and the rules on them.

A toy has V - 1 real tokens, and the mask comes last.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mdlm.sampling import Canvas, Prediction, Row, Sampler, Stops, decode

M = -1  # A mask, in the rows that tests write.


class Mixture(NamedTuple):
    """An even mixture of independent positions. Its posterior has a closed form."""

    probs: jax.Array  # [components, positions, real tokens]

    @classmethod
    def random(cls, seed, components=6, length=16, tokens=5, spread=0.15):
        rng = np.random.default_rng(seed)
        probs = rng.dirichlet([spread] * tokens, (components, length)) + 1e-3
        return cls(jnp.asarray(probs / probs.sum(-1, keepdims=True), jnp.float32))

    @property
    def mask_id(self):
        return self.probs.shape[-1]

    def __call__(self, query, last):
        probs = self.probs[:, query.positions]  # [components, B, L, tokens]
        shown = jax.nn.one_hot(query.tokens, self.mask_id) * query.present[..., None]
        weights = jax.nn.softmax(jnp.einsum("cblv,blv->cb", jnp.log(probs), shown), axis=0)
        posterior = jnp.einsum("cb,cblv->blv", weights, probs)[:, -last:]
        return jnp.pad(jnp.log(posterior), [(0, 0), (0, 0), (0, 1)])

    def posterior(self, row):
        """The same for one row with M in it, in NumPy."""
        probs = np.asarray(self.probs, np.float64)[:, : len(row)]
        weights = np.ones(len(probs))
        for position, token in enumerate(row):
            if token != M:
                weights *= probs[:, position, token]
        return np.tensordot(weights / weights.sum(), probs, 1)


class Attentive(NamedTuple):
    """A Mixture that has every ability, and that gives each slot what it alone can see.

    Embeddings and memory tilt a slot's logits. A visible token gets the mask's logit too: the log
    of the probability that it is wrong.
    """

    mixture: Mixture
    table: jax.Array  # [V, real tokens]
    abilities = frozenset({"embeddings", "shadows", "history", "reflect"})

    @classmethod
    def random(cls, seed, **options):
        mixture = Mixture.random(seed, **options)
        shape = mixture.mask_id + 1, mixture.mask_id
        return cls(
            mixture, jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)
        )

    @property
    def mask_id(self):
        return self.mixture.mask_id

    def remember(self, memory, tokens):
        return 0.5 * (memory + 0.1 * self.table[tokens])

    def __call__(self, query, last):
        probs = self.mixture.probs[:, query.positions]
        shown = jax.nn.one_hot(query.tokens, self.mask_id)
        sees = query.attention_mask() & ~jnp.eye(shown.shape[1], dtype=bool)[None]
        evidence = jnp.einsum("cbsv,bsv,bls->cbl", jnp.log(probs), shown, sees.astype(float))
        logits = jnp.log(jnp.einsum("cbl,cblv->blv", jax.nn.softmax(evidence, axis=0), probs))
        logits += query.memory
        if query.embeddings is not None:
            logits += query.embeddings - self.table[query.tokens]
        p = jax.nn.softmax(logits)
        wrong = jnp.where(shown.any(-1), 0.3 * (1 - (p * shown).sum(-1)), 0)
        return jnp.log(jnp.concatenate([p, wrong[..., None]], axis=-1))[:, -last:]

    def predict(self, row, position, tilt):
        """The same for one position of a row, in NumPy: p over the real tokens, and p(mask)."""
        others = [M if i == position else token for i, token in enumerate(row)]
        p = self.mixture.posterior(others)[position] * np.exp(tilt)
        p /= p.sum()
        return p, 0 if row[position] == M else 0.3 * (1 - p[row[position]])


class Fixed(NamedTuple):
    """The same logits whatever it is shown."""

    logits: jax.Array  # [positions, V]

    @classmethod
    def of(cls, probs):
        return cls(jnp.log(jnp.pad(jnp.array(probs, jnp.float32), [(0, 0), (0, 1)])))

    @classmethod
    def writing(cls, tokens, confidence=0.9, size=4):
        sure = np.broadcast_to(confidence, len(tokens))[:, None]
        return cls.of(np.where(np.eye(size)[tokens] > 0, sure, (1 - sure) / (size - 1)))

    @property
    def mask_id(self):
        return self.logits.shape[-1] - 1

    def __call__(self, query, last):
        return self.logits[query.positions[:, -last:]]


@jax.tree_util.register_pytree_node_class
class Watched:
    """Keeps what a toy was shown, call by call."""

    def __init__(self, toy, calls=None):
        self.toy, self.mask_id = toy, toy.mask_id
        self.calls = _Calls() if calls is None else calls

    def tree_flatten(self):
        return (self.toy,), (self.mask_id, self.calls)

    @classmethod
    def tree_unflatten(cls, fixed, leaves):
        self = object.__new__(cls)
        (self.toy,), (self.mask_id, self.calls) = leaves, fixed
        return self

    def __call__(self, query, last):
        jax.debug.callback(lambda x: self.calls.append(np.array(x)), query.tokens, ordered=True)
        return self.toy(query, last)

    def masks(self):
        """The masked positions of the first row, at each call."""
        jax.effects_barrier()
        return [np.flatnonzero(tokens[0] == self.mask_id).tolist() for tokens in self.calls]

    def order(self):
        """The positions of the first row that each pass committed."""
        masks = self.masks()
        return [sorted(set(a) - set(b)) for a, b in zip(masks, [*masks[1:], []], strict=True)]


class _Calls(list):
    __hash__, __eq__ = object.__hash__, object.__eq__


def arguments(
    toy, rows, rule, *, seeds=None, stop=(), stops=None, banned=(), draft=False, **settings
):
    """For `decode`. In `rows`, None is padding and M a mask. In a `draft` all is editable."""
    size = toy.mask_id + 1
    present = np.array([[token is not None for token in row] for row in rows])
    tokens = np.array([[token or 0 for token in row] for row in rows])
    canvas = Canvas(
        jnp.array(tokens % size), jnp.array(present), jnp.array(present & ((tokens == M) | draft))
    )
    keys = jax.vmap(jax.random.key)(jnp.array(range(len(rows)) if seeds is None else seeds))
    rules = rule if isinstance(rule, list) else [rule]
    sampler, stops = Sampler.of(*rules, **settings), stops or Stops.build(size, stop)
    return toy, sampler, canvas, keys, stops, jnp.array(np.isin(range(size), banned))


def run(*args, **options):
    return jax.device_get(decode(*arguments(*args, **options)))


def scene(probs, masked=None, *, step=0, steps=100, stop=()):
    """What a rule sees when a pass gives `probs`."""
    probs = jnp.array(probs, jnp.float32)
    width, size = probs.shape
    masked = jnp.array(np.isin(range(width), range(width) if masked is None else masked))
    row = Row(
        tokens=jnp.where(masked, size, 0),
        positions=jnp.arange(width),
        givens=jnp.where(masked, -1, 0),
        number=jnp.int32(0),
        places=jnp.arange(width),
        whole=jnp.where(masked, size, 0),
        editable=masked,
        block=masked,
        masked=masked,
        written=jnp.zeros_like(masked),
        drafted=jnp.bool(False),
        changes=jnp.zeros(width, int),
        changed=jnp.zeros_like(masked),
        mask_id=size,
        step=jnp.int32(step),
        steps=jnp.int32(steps),
        block_step=jnp.int32(step),
        block_steps=jnp.int32(steps),
        filling=jnp.bool(False),
        is_stop=jnp.array(np.isin(range(size), stop)),
        abilities=frozenset(),
        banned=jnp.zeros(size, bool),
        key=jax.random.key(0),
    )
    return row, Prediction(jnp.log(probs), jnp.log(probs), probs.argmax(-1), masked)


def committed(rule, *scenes):
    """The positions that `rule` commits in the last of `scenes`, having seen the others."""
    state = rule.start(rule.init(scenes[0][0]), scenes[0][0])
    for row, prediction in scenes:
        chosen, state = rule.commit(state, row, prediction)
    return np.flatnonzero(chosen).tolist()
