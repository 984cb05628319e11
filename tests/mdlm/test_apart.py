import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import dense_logits, tiny

from mdlm.data.rows import Batch
from mdlm.model.params import for_sampling, params_of, with_params
from mdlm.objectives.block import clean_pass


@pytest.mark.parametrize("kind", ["tied", "separate"])
def test_layers_that_lie_apart_are_the_same_model(kind):
    stacked = tiny(kind, model__unroll=True)
    params = params_of(stacked)
    model = for_sampling(with_params(stacked.config, jax.tree.map(jnp.copy, params)))
    assert (len(jax.tree.leaves(model)) > len(params)) == (jax.default_backend() == "cpu")
    jax.tree.map(np.testing.assert_array_equal, params_of(model), params)

    clean, noisy = np.random.default_rng(0).integers(0, 6, (2, 12))
    batch = Batch.of(clean[None])
    logits = jax.jit(lambda m: clean_pass(m, batch).denoiser(batch.query(noisy[None]), 7))(model)
    np.testing.assert_allclose(logits[0], dense_logits(stacked, noisy, clean)[0][-7:], atol=1e-4)
