"""Every kind of model with random weights, and their logits in NumPy with one dense mask."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, softmax

from mdlm.checkpoints.run_folder import Run
from mdlm.core.config import complete
from mdlm.data.tokenizers import CharTokenizer
from mdlm.inference.language_model import LanguageModel
from mdlm.model.params import init_params, params_of, with_params

EOS, MASK = 4, 5
_SHAPE = {"model.width": 16, "model.layers": 2, "model.heads": 4, "model.kv_heads": 2}
_SHAPE |= {"model.mlp_width": 24, "model.dtype": "float32", "data.length": 12}
_BLOCK = {"model.block_size": 4}
_CAUSAL = _BLOCK | {"objective.next_token": True}
_GEMMA = {"objective.uniform_loss": "cross_entropy", "model.self_conditioning": True}
KINDS = {
    "full": {},
    "block": _BLOCK,
    "tied": _BLOCK | {"model.decoder_layers": 1},
    "separate": _BLOCK | {"model.decoder_layers": 2, "model.separate_decoder": True},
    "hybrid": _CAUSAL | {"objective.diffusion_weight": 0.3},
    "ar": _CAUSAL | {"model.block_size": 1, "objective.name": "ar"},
    "wedlm": _CAUSAL | {"objective.name": "wedlm", "model.reordering": True},
    "edit": {"objective.name": "edit"},
    "uniform": {"objective.name": "uniform"},
    "gemma": _CAUSAL | _GEMMA | {"objective.name": "uniform", "model.decoder_layers": 1},
    "reflect": _BLOCK | {"objective.name": "reflective", "model.history": True},
}


def run_of(kind, **fields):
    """A field `a.b` is written `a__b`."""
    fields = {name.replace("__", "."): value for name, value in fields.items()}
    return Run(Path(), complete(_SHAPE | KINDS[kind] | fields), CharTokenizer("abcd"), "")


def around(denoiser, alphabet="abcd"):
    """Any denoiser as users hold a model."""
    return LanguageModel(denoiser, CharTokenizer(alphabet), run_of("full", data__length=32).config)


@functools.cache
def tiny(kind, seed=0, **fields):
    config, rng = run_of(kind, **fields).model_config, np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda: init_params(config, jax.random.key(0)))
    params = {k: rng.normal("scale" in k, 0.4, x.shape) for k, x in sorted(shapes.items())}
    with jax.ensure_compile_time_eval():  # The cache must not keep a caller's tracers.
        return with_params(config, {k: jnp.asarray(x, jnp.float32) for k, x in params.items()})


def dense_logits(model, noisy, clean):
    """The logits of the noisy and of the clean half of [noisy; clean], as BD3LM lays it out."""
    config = model.config
    w = {name: np.asarray(value, np.float64) for name, value in params_of(model).items()}
    i, j = np.indices((len(clean), len(clean)))
    size = config.block_size or len(clean)
    end = (i // size + 1) * size
    clean_end = i + 1 if config.causal else end
    own, earlier = i // size == j // size, (j < end - size) & (j >= end - config.window)
    clean_mask = (j < clean_end) & (j >= clean_end - config.window)

    heads, width = config.heads, config.width // config.heads

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * scale

    def rope(x):
        half = width // 2
        rates = config.rope_base ** (-np.arange(half) / half)
        turn = np.exp(1j * np.outer(np.arange(len(x)) % len(clean), rates))
        turned = (x[:, :half] + 1j * x[:, half:]) * turn
        return np.hstack([turned.real, turned.imag])

    def layer(stack, index, x, others, mask):
        p = {name.split(".")[1]: x[index] for name, x in w.items() if name.startswith(stack)}
        h = norm(np.vstack([x, *others]), p["attention_norm"])
        q, k, v = ((h @ p[name]).reshape(len(h), -1, width) for name in ("query", "key", "value"))
        scores = [rope(q[: len(x), n]) @ rope(k[:, n // 2]).T / width**0.5 for n in range(heads)]
        mixed = [
            softmax(np.where(mask, s, -np.inf), 1) @ v[:, n // 2] for n, s in enumerate(scores)
        ]
        x = x + np.hstack(mixed) @ p["output"]
        h = norm(x, p["mlp_norm"])
        return x + ((h @ p["gate"]) * expit(h @ p["gate"]) * (h @ p["up"])) @ p["down"]

    x, *states = w["embedding"][noisy], w["embedding"][clean]
    for index in range(config.layers):
        states.append(layer("layers", index, states[-1], [], clean_mask))
    count = config.decoder_layers or config.layers
    for n in range(count):
        top = config.layers - count + n
        where = ("decoder", n, x, states[-1:]) if config.separate_decoder else None
        x = layer(*(where or ("layers", top, x, [states[top]])), np.hstack([own, earlier]))
    return [norm(y, w["norm.scale"]) @ w["head"] for y in (x, states[-1])]
