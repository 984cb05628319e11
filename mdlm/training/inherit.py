"""What a run takes from its `init` and its `teacher`: a shape, a tokenizer and weights."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from mdlm.config import complete, flatten, override_fields, recipe_fields
from mdlm.configs import pretrained
from mdlm.errors import InputError
from mdlm.generation import LanguageModel
from mdlm.loading import load_onto, read_description
from mdlm.model import lora
from mdlm.model.config import ARCHITECTURE, compute_dtype
from mdlm.model.params import Params, init_params, params_of
from mdlm.model.transformer import Transformer
from mdlm.objectives import DISTILLATIONS, POST_TRAINING
from mdlm.objectives.choose import make_objective
from mdlm.training.run_folder import Run

# The weights only make sense with these. A student may have a shape of its own.
_WIDTHS = "model.width", "model.heads", "model.kv_heads", "model.mlp_width"
_FIXED = "data.kind", "data.tokenizer", *(f"model.{field}" for field in ARCHITECTURE)
# These hold unless the recipe names its own data.
_DEFAULTS = "data.length", "data.path", "data.held_out", "data.largest_term"
_READING = "validation_path", "field", "encoding", "lossy", "packing", "chat", "skip_long"
# The kind of model, which post-training keeps. Other recipes may convert to another.
_KIND = (
    *("model.block_size", "model.decoder_layers", "model.separate_decoder"),
    *("objective.next_token", "objective.diffusion_weight"),
)


def load_recipe(spec: str, overrides: Mapping[str, str], workdir: Path) -> ConfigDict:
    """The training config: the recipe, then what `init` passes on, then the overrides."""
    fields, own = recipe_fields(spec), override_fields(overrides)
    config = complete(fields | own)
    earlier = Run.read(workdir).config if Run.exists(workdir) else None
    if origin := config.init or config.teacher:
        # A run that has begun holds all that it inherited, and outlives its parent.
        orphaned = earlier and not Path(origin).exists()  # Or is a name to download.
        parent = flatten(earlier if orphaned else read_description(origin).config)
        if parent["data.kind"] != config.data.kind:
            raise InputError(
                f"{origin} was trained on {parent['data.kind']}; start it from that recipe, "
                f"and not from {spec}"
            )
        inherited = list(_FIXED)
        if parent["data.tokenizer"] == "pretrained" and spec.partition(":")[0] == "text":
            fields |= pretrained.settings(config)
        if parent["data.path"] or config.data.kind != "text":
            inherited += [] if fields.get("data.path") else _DEFAULTS
            inherited += [] if config.data.path else [f"data.{field}" for field in _READING]
        if not config.model.block_size and config.objective.name != "uniform":
            inherited.append("model.shift")
        if config.objective.name in ("reflective", *POST_TRAINING):
            inherited += _KIND
            _check_masked(origin, parent["objective.name"])
        config = complete(fields | {field: parent[field] for field in inherited} | own)
    section = config.objective
    if section.name == "progressive" and section.rounds and not section.round_steps:
        even = max(math.ceil(config.train.steps / len(section.rounds)), 1)
        section.round_steps = (earlier and earlier.objective.round_steps) or even
    return config


def _check_masked(path: str, objective: str) -> None:
    if objective in ("uniform", "ar"):
        raise InputError(
            f"{path} was not trained on masks, which this objective builds on; "
            "start from a model that was"
        )


def load_parents(
    config: ConfigDict, mesh: Mesh | None = None
) -> tuple[LanguageModel | None, LanguageModel | None]:
    """The model to start from, and the one to keep frozen."""
    dtype = "bfloat16" if config.model.lora_rank else "float32"
    parent = load_onto(config.init, mesh, dtype) if config.init else None
    if not config.teacher:
        return parent, parent
    teacher = load_onto(config.teacher, mesh, compute_dtype(config.model.dtype))
    _check_masked(config.teacher, teacher.config.objective.name)
    if parent and parent.tokenizer.to_json() != teacher.tokenizer.to_json():
        raise InputError(
            f"the teacher {config.teacher} has another tokenizer than {config.init}; "
            "leave out --config.init, or name a student with the teacher's tokenizer"
        )
    return parent, teacher


def starting_point(
    run: Run, parent: LanguageModel | None, frozen: LanguageModel
) -> tuple[Params, Params]:
    """The weights that do not start at random, and the frozen ones."""
    config, then = run.config, frozen.config
    name = config.teacher or config.init
    if not parent and config.data.tokenizer != then.data.tokenizer:
        raise InputError(
            f"the teacher {name} has another tokenizer than data.tokenizer="
            f"{config.data.tokenizer!r}; leave that out, and it is taken from there"
        )
    if config.objective.name in DISTILLATIONS:
        if config.data.length > then.data.length:
            raise InputError(
                f"the teacher {name} has a length of {then.data.length}; "
                "set --config.data.length to no more"
            )
        if (
            config.objective.name == "progressive"
            and config.model.block_size != then.model.block_size
        ):
            raise InputError(
                f"the teacher {name} has model.block_size={then.model.block_size}; keep that, or "
                "change it by the recipe's :trajectory variant"
            )
    assert isinstance(frozen.denoiser, Transformer)
    params = starting_params(run, parent) if parent else {}
    needed = make_objective(config, run.tokenizer).needs_frozen
    return params, params_of(frozen.denoiser) if needed else {}


def starting_params(run: Run, parent: LanguageModel) -> Params:
    """The parent's weights that this run's model has too. Says which parts differ.

    A student with fewer layers gets evenly spaced ones, and one of another width gets nothing.
    """
    now, then = flatten(run.config), flatten(parent.config)
    student = run.config.objective.name in DISTILLATIONS
    for field in _FIXED:
        if now[field] != then[field] and not (student and field in (*_WIDTHS, "model.layers")):
            raise InputError(
                f"{field} is {now[field]!r:.40}, and {then[field]!r:.40} in {run.config.init}; "
                "leave it out, and it is taken from there"
            )
    assert isinstance(parent.denoiser, Transformer)
    params = lora.merged(parent.denoiser.config, params_of(parent.denoiser))
    if now["model.layers"] < then["model.layers"]:
        kept = np.linspace(0, then["model.layers"] - 1, now["model.layers"]).round().astype(int)
        params = {k: x[kept] if k.startswith("layers.") else x for k, x in params.items()}
    wanted = jax.eval_shape(lambda: init_params(run.model_config, jax.random.key(0)))
    adapters, base = lora.split(run.model_config, wanted)
    wanted = base or adapters
    alike = all(now[field] == then[field] for field in _WIDTHS)
    fitting = {
        name: value
        for name, value in params.items()
        if alike and name in wanted and wanted[name].shape == value.shape
    }
    if base and (new := base.keys() - fitting.keys() - {"first"}):
        raise InputError(
            f"the weight {min(new)} is new, and LoRA would never train it; "
            "set --config.model.lora_rank=0"
        )
    for names, fate in [(params, "are dropped"), (wanted, "start at random")]:
        if parts := sorted({name.partition(".")[0] for name in names.keys() - {*fitting, "first"}}):
            print(f"Another kind of model: the weights {', '.join(parts)} {fate}", file=sys.stderr)
    return fitting
