import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Fixed, M, Watched, run, scene

from mdlm.sampling.draw import Draw
from mdlm.sampling.rules.confidence import Confidence


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 0.0}, [0, 1, 0, 0]),
        ({"temperature": 1.0}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0.5}, np.square([0.15, 0.5, 0.05, 0.3])),
        ({"temperature": 1.0, "top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"temperature": 1.0, "top_p": 0.81}, [0.15, 0.5, 0, 0.3]),  # The crossing token stays.
        ({"temperature": 1.0, "top_p": 0.0}, [0, 1, 0, 0]),
        ({"temperature": 1.0, "top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_truncated_tempered_distribution(settings, weights):
    proposal = Draw(**settings).propose(None, *scene([[0.15, 0.5, 0.05, 0.3]] * 4000)).proposal
    shares = np.bincount(proposal, minlength=4) / 4000
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.025)
    assert not shares[np.array(weights) == 0].any()


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_rare_tokens_are_drawn():
    row, prediction = scene(np.full((64, 2**17 + 1), np.exp(-17.0)))
    prediction = prediction._replace(log_probs=prediction.log_probs.at[:, 0].set(0))
    draw = jax.jit(
        lambda key, p: Draw(temperature=1.0).propose(None, row._replace(key=key), p).proposal
    )
    tail = sum((draw(jax.random.key(seed), prediction) > 0).sum() for seed in range(128))
    assert 25 <= tail <= 65


@pytest.mark.slow
def test_bfloat16_logits_are_widened_first():
    logits = jax.random.normal(jax.random.key(0), (16, 9), jnp.bfloat16)
    narrow, wide = (
        run(Fixed(z), [[M] * 16] * 8, Confidence(), temperature=1.0).tokens
        for z in (logits, logits.astype(jnp.float32))
    )
    assert narrow.tolist() == wide.tolist()
    toy = Watched(Fixed(Fixed.writing([0, 0], [0.9990, 0.9995]).logits.astype(jnp.bfloat16)))
    run(toy, [[M, M]], Confidence())
    assert toy.order() == [[1], [0]]


@pytest.mark.parametrize("temperature", [0.0, 0.1, 1.0])
def test_confidence_is_read_before_temperature_and_top_p(temperature):
    toy = Watched(Fixed.writing([0] * 4, [0.92, 0.94, 0.96, 0.98]))
    run(toy, [[M] * 4], Confidence(), temperature=temperature, top_p=0.9)
    assert toy.order() == [[3], [2], [1], [0]]
