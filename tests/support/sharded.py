"""Runs in a child process that has several devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from models import EOS, MASK, run_of

from mdlm.inference.samplers import resolve_sampler
from mdlm.model.params import abstract_params, with_params
from mdlm.parallel.mesh import make_mesh
from mdlm.parallel.placement import spread
from mdlm.sampling import Canvas, Stops, decode


def cache_shapes(_):
    """Prints the shapes that the cache has on one device, anywhere in the compiled program."""
    run = run_of("block")
    mesh = make_mesh({"tensor": 2}, run.config.model.to_dict())
    config = run.model_config.on(mesh)
    model = with_params(config, abstract_params(config))
    canvas = Canvas(np.full((6, 40), MASK), np.ones((6, 40), bool), np.ones((6, 20), bool))
    shared = jax.random.split(jax.random.key(0), 6), Stops.build(6, [EOS]), jnp.zeros(6, bool)
    lowered = decode.lower(model, resolve_sampler("less", {}, {}), spread(canvas, mesh), *shared)
    print(*set(re.findall(r"f32\[(2,\d,\d,16,4)\]", lowered.compile().as_text())))
