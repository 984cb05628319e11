"""Measures how early the model's prediction of a token is final, at one commit per pass.

python examples/settling.py CHECKPOINT PROMPTS.txt [MAX_TOKENS]
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

import mdlm
from mdlm.sampling import Prediction, Row, Rule, best

State = tuple[Int[Array, " W"], Int[Array, " W"]]  # Each guess, and the pass that first made it.
passes: list[int] = []


class Settling(Rule):
    def init(self, row: Row) -> State:
        return jnp.full_like(row.tokens, -1), jnp.zeros_like(row.tokens)

    def commit(
        self, state: State, row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], State]:
        since = jnp.where(prediction.proposal == state[0], state[1], row.step + 1)
        chosen = best(prediction.confidence, prediction.candidates)
        jax.debug.callback(lambda x: passes.extend(filter(None, x.tolist())), since * chosen)
        return chosen, (prediction.proposal, since)


if __name__ == "__main__":
    checkpoint, path, *length = sys.argv[1:]
    prompts = Path(path).read_text(encoding="utf-8-sig").splitlines()
    max_tokens = int(length[0]) if length else None
    mdlm.load(checkpoint).generate(prompts, Settling(), max_tokens=max_tokens, temperature=0.0)
    jax.effects_barrier()
    for count in (1, 12):
        print(f"{np.mean(np.array(passes) <= count):.1%} of the tokens are final by pass {count}")
