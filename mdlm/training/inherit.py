"""Loads the tokenizer and weights that a run inherits from its parents, `init` and `teacher`."""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from mdlm.checkpoints.opening import Checkpoint
from mdlm.checkpoints.run_folder import Run
from mdlm.core.config import flatten
from mdlm.core.errors import InputError
from mdlm.core.progress import say
from mdlm.inference.language_model import LanguageModel
from mdlm.model import lora
from mdlm.model.config import ARCHITECTURE, compute_dtype
from mdlm.model.drafter import REDUCED_HEAD, reduced_vocabulary
from mdlm.model.params import Params, init_params, params_of, with_params
from mdlm.model.transformer import Transformer
from mdlm.objectives.choose import make_objective, objective_class, trained_noise

# Inherited weights need these fields unchanged, but a student may have its own widths and depth.
_WIDTHS = "model.width", "model.heads", "model.kv_heads", "model.mlp_width"
FIXED = "data.kind", "data.tokenizer", *(f"model.{field}" for field in ARCHITECTURE)


def check_masked(path: str, config: ConfigDict) -> None:
    if trained_noise(config) != "mask":
        raise InputError(
            f"{path} was not trained on masks, which this objective builds on; "
            "start from a model that was"
        )


def shares_base(config: ConfigDict) -> bool:
    """Returns whether the frozen model is the one that LoRA adapts, so both can share weights."""
    return config.model.lora_rank > 0 and config.teacher in ("", config.init)


def parent_dtypes(config: ConfigDict) -> dict[str, str]:
    """Returns the path of each model that a run loads, with the dtype to load it in."""
    dtypes = {config.teacher: compute_dtype(config.model.dtype, config.model.width)}
    dtypes[config.init] = "bfloat16" if config.model.lora_rank else "float32"
    return {path: dtype for path, dtype in dtypes.items() if path}


def load_parents(
    config: ConfigDict, mesh: Mesh | None = None
) -> tuple[LanguageModel | None, LanguageModel | None]:
    """Returns the model to start from and the model to keep frozen.

    It unties `config` if the weights of `init` turn out to have a head of their own.
    """
    models = {}
    for path, dtype in parent_dtypes(config).items():
        checkpoint = Checkpoint.open(path, None, None, mesh)
        models[path] = LanguageModel(*checkpoint.read(dtype))
        untied = checkpoint.config.model.tied and not models[path].config.model.tied
        if untied and path == config.init:
            config.model.tied = False
    if config.model.lora_rank:
        models[config.init] = _without_adapters(models[config.init])
    parent = models.get(config.init)
    if not config.teacher:
        return parent, parent
    teacher = models[config.teacher]
    check_masked(config.teacher, teacher.config)
    if parent and not parent.tokenizer.has_the_ids_of(teacher.tokenizer):
        raise InputError(
            f"the teacher {config.teacher} has another tokenizer than {config.init}; "
            "leave out --config.init, or name a student with the teacher's tokenizer"
        )
    return parent, teacher


def _without_adapters(model: LanguageModel) -> LanguageModel:
    """Merges any LoRA adapters into the base weights in place, which invalidates `model`."""
    assert isinstance(model.denoiser, Transformer)
    config = model.denoiser.config
    params = lora.merged(config, params_of(model.denoiser), in_place=True)
    denoiser = with_params(dataclasses.replace(config, lora_rank=0), params)
    return dataclasses.replace(model, denoiser=denoiser)


def starting_point(
    run: Run, parent: LanguageModel | None, frozen: LanguageModel
) -> tuple[Params, Params]:
    """Returns the inherited initial weights and the frozen model's weights."""
    config, then = run.config, frozen.config
    name = config.teacher or config.init
    if not parent and config.data.tokenizer != then.data.tokenizer:
        raise InputError(
            f"the teacher {name} has another tokenizer than data.tokenizer="
            f"{config.data.tokenizer!r}; leave that out, and it is taken from there"
        )
    objective_class(config).check_teacher(config, then, name)
    assert isinstance(frozen.denoiser, Transformer)
    params = starting_params(run, parent) if parent else {}
    needed = make_objective(config, run.tokenizer).needs_frozen
    return params, params_of(frozen.denoiser) if needed else {}


def starting_params(run: Run, parent: LanguageModel) -> Params:
    """Returns the parent's weights that fit this run's model, and prints which parts do not.

    A student with fewer layers gets evenly spaced ones, and one of another width gets nothing.
    """
    now, then = flatten(run.config), flatten(parent.config)
    student = objective_class(run.config).distils
    for field in FIXED:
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
    _, base = lora.split(run.model_config, wanted)
    if run.model_config.drafter and (ids := reduced_vocabulary(run.model_config)) is not None:
        tied = "head" not in params
        params[REDUCED_HEAD] = params["embedding"][ids].T if tied else params["head"][:, ids]
    wanted = base if run.config.model.lora_rank else wanted
    alike = all(now[field] == then[field] for field in _WIDTHS)
    fitting = {
        name: value
        for name, value in params.items()
        if alike and name in wanted and wanted[name].shape == value.shape
    }
    if run.config.model.lora_rank and (new := base.keys() - fitting.keys() - {"first"}):
        raise InputError(
            f"the weight {min(new)} is new, and LoRA would never train it; "
            "set --config.model.lora_rank=0"
        )
    for names, fate in [(params, "are dropped"), (base or wanted, "start at random")]:
        if parts := sorted({name.partition(".")[0] for name in names.keys() - {*fitting, "first"}}):
            say(f"Another kind of model: the weights {', '.join(parts)} {fate}")
    return fitting
