"""What a run takes from the one that `init` names: its shape, its tokenizer and its weights."""

from collections.abc import Mapping
from pathlib import Path

from ml_collections import ConfigDict

from mdlm.config import complete, flatten, override_fields, recipe_fields
from mdlm.errors import InputError
from mdlm.generation import LanguageModel
from mdlm.model.params import Params, params_of
from mdlm.model.transformer import Transformer
from mdlm.training.run_folder import Run

# The weights only make sense with these.
_SHAPE = "width", "layers", "heads", "kv_heads", "mlp_width", "rope_base", "position_features"
_FIXED = "data.kind", "data.tokenizer", *(f"model.{field}" for field in _SHAPE)
_DEFAULTS = ("data.length", "data.path", "data.held_out")  # Unless the recipe names its own data.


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
            f"{config.init} is a {parent['data.kind']} model; start it from that recipe, "
            f"and not from {spec}"
        )
    inherited = _FIXED if fields.get("data.path") else (*_FIXED, *_DEFAULTS)
    return complete(fields | {field: parent[field] for field in inherited} | own)


def starting_params(run: Run, parent: LanguageModel) -> Params:
    now, then = flatten(run.config), flatten(parent.config)
    for field in _FIXED:
        if now[field] != then[field]:
            raise InputError(
                f"{field} is {now[field]!r:.40}, and {then[field]!r:.40} in {run.config.init}; "
                "leave it out, and it is taken from there"
            )
    assert isinstance(parent.denoiser, Transformer)
    return params_of(parent.denoiser)
