import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import dense_logits, tiny

from mdlm.data.rows import Batch
from mdlm.model.params import params_of, with_params
from mdlm.model.storage import for_sampling
from mdlm.objectives.block import clean_pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flipped_from", "rows"), [("tied", 512, 1), ("separate", 0, 1), ("tied", 0, 11)]
)
def test_layers_that_lie_apart_are_the_same_model(kind, flipped_from, rows, monkeypatch):
    monkeypatch.setattr("mdlm.model.storage._TRANSPOSED_FROM", flipped_from)
    stacked = tiny(kind, model__unroll=True)
    params = params_of(stacked)
    model = with_params(
        stacked.config, for_sampling(stacked.config, jax.tree.map(jnp.copy, params))
    )
    assert (len(jax.tree.leaves(model)) > len(params)) == (jax.default_backend() == "cpu")
    jax.tree.map(np.testing.assert_array_equal, params_of(model), params)

    clean, noisy = np.random.default_rng(0).integers(0, 6, (2, 12))
    batch, shown = Batch.of(np.tile(clean, (rows, 1))), np.tile(noisy, (rows, 1))
    logits = jax.jit(lambda m: clean_pass(m, batch).denoiser(batch.query(shown), 7))(model)
    np.testing.assert_allclose(logits[0], dense_logits(stacked, noisy, clean)[0][-7:], atol=1e-4)
