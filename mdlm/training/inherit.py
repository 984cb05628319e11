"""What a run takes from the one that `init` names: its shape, its tokenizer and its weights."""

import sys
from collections.abc import Mapping
from pathlib import Path

import jax
from ml_collections import ConfigDict

from mdlm.config import complete, flatten, override_fields, recipe_fields
from mdlm.errors import InputError
from mdlm.generation import LanguageModel
from mdlm.model.params import Params, init_params, params_of
from mdlm.model.transformer import Transformer
from mdlm.training.run_folder import Run

# The weights only make sense with these.
_SHAPE = "width", "layers", "heads", "kv_heads", "mlp_width", "rope_base", "position_features"
_FIXED = "data.kind", "data.tokenizer", *(f"model.{field}" for field in _SHAPE)
_DEFAULTS = ("data.length", "data.path", "data.held_out")  # Unless the recipe names its own data.
# The kind of model, which reflective post-training keeps. Other recipes may convert to another.
_KIND = (
    *("model.block_size", "model.decoder_layers", "model.separate_decoder"),
    *("objective.next_token", "objective.diffusion_weight"),
)


def load_recipe(spec: str, overrides: Mapping[str, str], workdir: Path) -> ConfigDict:
    """The training config: the recipe, then what `init` passes on, then the overrides."""
    fields, own = recipe_fields(spec), override_fields(overrides)
    config = complete(fields | own)
    if not config.init:
        return config
    # A run that has begun holds all that it inherited, and outlives its parent.
    orphaned = not Path(config.init).exists() and Run.exists(workdir)
    parent = flatten(Run.read(workdir if orphaned else Path(config.init)).config)
    if parent["data.kind"] != config.data.kind:
        raise InputError(
            f"{config.init} was trained on {parent['data.kind']}; start it from that recipe, "
            f"and not from {spec}"
        )
    inherited = _FIXED if fields.get("data.path") else (*_FIXED, *_DEFAULTS)
    if config.objective.name == "reflective":
        inherited = (*inherited, *_KIND)
        if parent["objective.name"] in ("uniform", "ar"):
            raise InputError(
                f"{config.init} was not trained on masks, which reflective masking builds on; "
                "start from a model that was"
            )
    return complete(fields | {field: parent[field] for field in inherited} | own)


def starting_params(run: Run, parent: LanguageModel) -> Params:
    """The parent's weights that this run's model has too. Says which parts differ."""
    now, then = flatten(run.config), flatten(parent.config)
    for field in _FIXED:
        if now[field] != then[field]:
            raise InputError(
                f"{field} is {now[field]!r:.40}, and {then[field]!r:.40} in {run.config.init}; "
                "leave it out, and it is taken from there"
            )
    assert isinstance(parent.denoiser, Transformer)
    params = params_of(parent.denoiser)
    wanted = jax.eval_shape(lambda: init_params(run.model_config, jax.random.key(0)))
    fitting = {
        name: value
        for name, value in params.items()
        if name in wanted and wanted[name].shape == value.shape
    }
    for names, fate in [(params, "are dropped"), (wanted, "start at random")]:
        if parts := sorted({name.partition(".")[0] for name in names.keys() - fitting.keys()}):
            print(f"Another kind of model: the weights {', '.join(parts)} {fate}", file=sys.stderr)
    return fitting
