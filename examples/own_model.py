"""Runs every training-free sampler on a Flax Linen model, through `adapter.py`."""

import jax
import jax.numpy as jnp
from adapter import Adapter
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from mdlm.sampling import Canvas, Decoded, Sampler, Stops, decode, rules

VOCABULARY, MASK = 12, 11
SAMPLERS = (
    *("ancestral", "confidence", "threshold", "entropy", "klass", "less", "tiebreak"),
    *("remdm", "wino", "asrd", "revise", "less+asrd"),
)


class Encoder(nn.Module):
    """A stand-in for your own model, which does not depend on mdlm."""

    def setup(self) -> None:
        self.embed, self.place = nn.Embed(VOCABULARY, 16), nn.Embed(64, 16)
        self.attend = nn.MultiHeadDotProductAttention(num_heads=2)

    def __call__(
        self, x: Float[Array, "B L D"], positions: Int[Array, "B L"], mask: Bool[Array, "B 1 #L L"]
    ) -> Float[Array, "B L V"]:
        x += self.place(positions)
        return self.embed.attend(x + self.attend(x, mask=mask))


def random_model() -> Adapter:
    model, ids = Encoder(), jnp.zeros((1, 1), int)
    params = model.init(jax.random.key(0), jnp.zeros((1, 1, 16)), ids, jnp.ones((1, 1, 1, 1), bool))
    return Adapter(params, model, MASK)


def fill(denoiser: Adapter, tokens: Int[Array, "B L"], name: str) -> Decoded:
    sampler = Sampler.of(*(rules.named(part)() for part in name.split("+")))
    canvas = Canvas(tokens, present=jnp.ones(tokens.shape, bool), editable=tokens == MASK)
    keys = jax.random.split(jax.random.key(0), len(tokens))
    banned = jnp.zeros(VOCABULARY, bool)
    return decode(denoiser, sampler, canvas, keys, Stops.build(VOCABULARY), banned)


if __name__ == "__main__":
    for name in SAMPLERS:
        result = fill(random_model(), jnp.array([[3, 1, MASK, MASK, MASK, 9]]), name)
        print(f"{name}: {result.tokens[0]} in {result.passes[0]} passes")
