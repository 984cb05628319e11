"""Losses that make their logits in chunks."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from models import run_of, tiny

from mdlm.data.rows import Batch
from mdlm.model.params import params_of, with_params
from mdlm.objectives.base import Context
from mdlm.objectives.choose import make_objective
from mdlm.training.dry_run import plan
from mdlm.training.recipe import load_recipe

KINDS = {"full": {}, "hybrid": {}, "gemma": {}, "uniform": {}, "edit": {"objective__max_gap": 3}}
KINDS |= {"reflect": {}}


def loss_and_gradient(kind, length, **changes):
    run, model = run_of(kind, **KINDS[kind]), tiny(kind)
    objective = make_objective(run.config, run.tokenizer)
    config = dataclasses.replace(model.config, **changes)
    batch = Batch.of(np.random.default_rng(0).integers(0, 4, (3, length)))

    def function(params):
        noised = objective.corrupt(jax.random.key(0), batch, Context(with_params(config, params)))
        return jax.value_and_grad(lambda p: objective.loss(with_params(config, p), noised)[0])(
            params
        )

    return jax.jit(function), params_of(model)


@pytest.mark.parametrize("kind", ["hybrid", pytest.param("gemma", marks=pytest.mark.slow)])
def test_chunks_change_neither_a_loss_nor_its_gradient(kind):
    whole, params = loss_and_gradient(kind, 11)
    chunked, _ = loss_and_gradient(kind, 11, logits_at_once=3 * 4 * 6)
    for x, y in zip(*map(jax.tree.leaves, (whole(params), chunked(params))), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_no_array_has_all_the_logits(kind):
    def shapes(**changes):
        function, params = loss_and_gradient(kind, 11, **changes)
        return {*re.findall(r"f32\[([\d,]+)\]", str(function.trace(params).jaxpr))}

    whole = {"3,11,6", "33,6"}
    assert not whole & shapes(logits_at_once=3 * 4 * 6)
    assert kind != "full" or whole <= shapes()


@pytest.mark.slow
def test_memory_is_linear_up_to_8192_tokens_of_a_large_vocabulary():
    def peak(length):
        fields = {"data.length": length, "train.batch_size": 1, "model.layers": 2}
        fields |= {"model.remat": True, "model.unroll": False, "optimizer.name": "adamw"}
        return plan(load_recipe("text", {k: str(v) for k, v in fields.items()}, None), 128_000).peak

    one_mask_of_bytes = 8192**2  # All the logits would take 60 times that.
    assert peak(8192) - peak(4096) < one_mask_of_bytes
