"""Validates a training config before anything is compiled or written."""

import math
from collections.abc import Collection

import jax
import numpy as np
from ml_collections import ConfigDict

from mdlm import tasks
from mdlm.checkpoints.metrics import SIGNS
from mdlm.checkpoints.run_folder import Run, model_config
from mdlm.configs import base
from mdlm.core.config import PLUGIN_FIELDS, Require, flatten
from mdlm.core.errors import InputError
from mdlm.core.plugins import is_plugin
from mdlm.core.sizes import DTYPES
from mdlm.data.rows import Batch
from mdlm.inference.generation import make_sampler
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.samplers import check_recipe
from mdlm.model.config import BIASES
from mdlm.model.params import abstract_model
from mdlm.model.parts import ACTIVATIONS
from mdlm.objectives.base import OPTIONS, Context
from mdlm.objectives.choose import OBJECTIVES, make_objective, objective_class
from mdlm.sampling import Denoiser
from mdlm.sampling.schedules import SCHEDULES
from mdlm.tasks import Source
from mdlm.training.rollouts import RolloutWriter

_CHOICES: dict[str, Collection[str]] = {
    "data.kind": tuple(tasks.names()),
    "data.packing": ("documents", "mdlm"),
    "model.norm": ("rms", "layer"),
    "model.activation": tuple(ACTIVATIONS),
    "model.dtype": DTYPES,
    "objective.name": OBJECTIVES.keys(),
    "objective.divergence": ("reverse", "forward"),
    "objective.uniform_loss": ("bound", "cross_entropy"),
    "objective.wrong_tokens": ("uniform", "model"),
    "objective.schedule": tuple(SCHEDULES),
    "optimizer.name": ("adamw", "muon"),
    "train.best_metric": ("auto", "none", *SIGNS),
}
_POSITIVE = {
    *("data.length", "data.grids", "data.problems", "objective.min_t", "mesh.tensor"),
    *("model.width", "model.layers", "model.heads", "model.mlp_width", "model.rope_base"),
    *("model.global_every", "model.local_rope_base", "model.norm_eps"),
    *("train.steps", "train.batch_size", "train.accumulation", "train.validation_rows"),
    *("train.log_every", "train.checkpoint_every", "rollout.updates"),
}


def _check_values(config: ConfigDict, sections: tuple[str, ...] = ("",)) -> Require:
    """Checks the choices and the signs of our own fields in `sections`. Returns a `Require`."""
    fields = flatten(config)

    def require(holds: object, field: str, fix: str) -> None:
        if not holds:
            shown = repr(fields[field])[:60]
            raise InputError(f"{field} is {shown}; set --config.{field} to {fix}")

    for field in flatten(base.get_config()):
        value, pluggable = fields[field], field in PLUGIN_FIELDS.values()
        if not field.startswith(sections) or (pluggable and is_plugin(value)):
            continue
        if choices := _CHOICES.get(field):
            fix = f"one of {', '.join(choices)}{', or FILE.py:Name' * pluggable}"
            require(value in choices, field, fix)
        if type(value) in (int, float):
            require(value > 0 or field not in _POSITIVE, field, "more than 0")
            require(0 <= value < math.inf, field, "a finite number of 0 or more")
    objective = config.objective
    require(objective.min_t <= objective.max_t <= 1, "objective.max_t", "between min_t and 1")
    for field in ("objective.max_wrong", "objective.generation", "objective.prompt_dropout"):
        require(fields[field] <= 1, field, "1 or less")
    return require


def check_loss(config: ConfigDict) -> None:
    """Checks only the objective's settings, for a loss that is used outside the training loop."""
    objective_class(config).check(config, _check_values(config, ("objective.", "rollout.")))


def check_config(config: ConfigDict, reads_data: bool = True) -> None:
    require = _check_values(config)
    data = config.data
    require(config.seed < 2**31, "seed", "less than 2^31")
    task = tasks.task_of(config)
    if task.reads_files:
        require(data.path or data.source or not reads_data, "data.path", "a text file")
        require(not (data.path and data.source), "data.path", "nothing, or leave out data.source")
        require(".py:" not in data.path, "data.path", "a file, and name code in data.source")
        require(not data.source or is_plugin(data.source), "data.source", "FILE.py:Name")
    else:
        for field in ("path", "source"):
            require(not data[field], f"data.{field}", "nothing, since the examples are generated")
    task.check(require)
    if data.own_answers:
        require(task.reads_files, "data.own_answers", "0, since the examples are generated")
        require(config.init, "init", "the model that is to answer the prompts")
    require(data.held_out < 1, "data.held_out", "less than 1")
    require(data.prompt_length < data.length, "data.prompt_length", "less than data.length")
    require(config.model.history_decay <= 1, "model.history_decay", "1 or less")
    require(config.model.dropout < 1, "model.dropout", "less than 1")
    unscored = config.train.best_metric == "validation_score" and not any(
        config.task[x] for x in ("scorer", "judge")
    )
    require(not unscored, "train.best_metric", "auto, or set --config.task.scorer")
    require(config.optimizer.ema < 1, "optimizer.ema", "less than 1")
    require(config.optimizer.cooldown <= 1, "optimizer.cooldown", "1 or less")
    require(config.optimizer.beta2 < 1, "optimizer.beta2", "less than 1")
    _check_architecture(config, require)
    _check_kind(config, require)
    _check_objective(config, require, reads_data)
    check_recipe(config.sampler.to_dict())


def _check_architecture(config: ConfigDict, require: Require) -> None:
    model, length = config.model, config.data.length
    if model.head_width:
        require(model.head_width % 2 == 0, "model.head_width", "an even number")
    else:
        fix = f"a multiple of {2 * model.heads}, twice model.heads"
        require(model.width % (2 * model.heads) == 0, "model.width", fix)
    require(
        model.heads % (model.kv_heads or 1) == 0, "model.kv_heads", f"a divisor of {model.heads}"
    )
    require(
        not model.position_features or _is_table(model.position_features, length),
        "model.position_features",
        f"() or {length} equally long tuples of ids, one for each position",
    )
    require(all(part in BIASES for part in model.biases), "model.biases", f"some of {BIASES}")
    scaling = model.rope_scaling
    numbers = len(scaling) == 4 and all(type(x) in (int, float) and x > 0 for x in scaling)
    require(
        not scaling or (numbers and scaling[1] < scaling[2]),
        "model.rope_scaling",
        "() or as (8,1,4,8192)",
    )
    most = model.learned_positions or length
    require(length <= most, "data.length", f"{most} or less, the positions that the model has")
    require(config.init or not model.lora_rank, "init", "the model that LoRA is to adapt")
    if model.block_size:
        require(not model.shift, "model.shift", "false: with blocks, use the :hybrid variant")


def _check_kind(config: ConfigDict, require: Require) -> None:
    model, objective, length = config.model, config.objective, config.data.length
    blocks = f"a divisor of data.length={length}"
    require(length % (model.block_size or 1) == 0, "model.block_size", f"0 or {blocks}")
    if model.decoder_layers or objective.next_token:
        need = "a decoder" if model.decoder_layers else "the next-token loss"
        require(model.block_size, "model.block_size", f"{blocks}, as {need} needs blocks")
    if model.reordering:
        require(objective.next_token, "objective.next_token", "true, as reordering is causal")
        for field in ("decoder_layers", "local_reach"):
            require(not model[field], f"model.{field}", "0, or leave out model.reordering")
    require(model.block_size or not model.window, "model.window", "0, as it is for block models")
    require(model.window % (model.block_size or 1) == 0, "model.window", "whole blocks")
    if model.separate_decoder:
        require(model.decoder_layers, "model.decoder_layers", "1 or more, for a separate decoder")
    else:
        require(
            model.decoder_layers <= model.layers,
            "model.decoder_layers",
            f"at most model.layers={model.layers}, whose top it is",
        )
    if not objective.next_token:
        require(objective.diffusion_weight == 1, "objective.diffusion_weight", "1, the only loss")


def _check_objective(config: ConfigDict, require: Require, reads_data: bool) -> None:
    objective, fields, task = objective_class(config), flatten(config), config.task
    objective.check(config, require)
    for field, fix in OPTIONS.items():
        require(field in objective.options or not fields[field], field, fix)
    require(not (task.scorer and task.judge), "task.scorer", "'', since the judge is a scorer")
    if config.rollout.only_right:
        scored = objective.distils and objective.rollout_sampler(config, 1) and task.scorer
        require(scored, "rollout.only_right", "false, as no teacher's whole answers are scored")
    if objective.rewarded and reads_data:  # A dry run scores nothing.
        require(task.scorer or task.judge, "task.scorer", "the reward, as module:function")


def check_samplers(run: Run) -> None:
    """Raises `InputError` if a recipe's samplers do not suit the models that run them."""
    config = run.config
    try:
        model = LanguageModel(abstract_model(run.model_config), run.tokenizer, config)
        make_sampler(model, config.sampler.name, {})
    except InputError as error:
        raise InputError(f"--config.sampler.name does not fit the model: {error}") from None
    writer = run.frozen_config if objective_class(config).distils else config
    try:
        if sampler := RolloutWriter.of(config, run.tokenizer).sampler(step=1):
            if sampler.committer.loop or sampler.revises:
                raise ValueError("it must fill each mask once, as confidence does")
            sampler.check(abstract_model(model_config(writer, run.tokenizer)))
    except ValueError as error:
        raise InputError(f"--config.rollout.sampler cannot write rollouts: {error}") from None


def check_users_loss(run: Run, source: Source) -> None:
    """Traces a user's loss, so that a mistake in it is reported before the folder is written."""
    config, objective = run.config, make_objective(run.config, run.tokenizer)
    if is_plugin(config.objective.name) and not objective_class(config).decodes:

        def loss(model: Denoiser, batch: Batch) -> object:
            context = Context(model if objective.needs_frozen else None, model)
            return objective.loss(model, objective.corrupt(jax.random.key(0), batch, context))

        batch = source.train.batch(np.zeros(config.train.batch_size, int))
        jax.eval_shape(loss, abstract_model(run.model_config), batch)


def check_prompts(config: ConfigDict, source: Source) -> None:
    if config.objective.prompt_dropout and not (source.paired or config.data.prompt_length):
        raise InputError(
            "objective.prompt_dropout finds no prompt to hide; train on prompts with responses, "
            "or set --config.data.prompt_length"
        )


def _is_table(rows: tuple, length: int) -> bool:
    return len(rows) == length and all(
        isinstance(row, tuple)
        and 0 < len(row) == len(rows[0])
        and all(type(i) is int and i >= 0 for i in row)
        for row in rows
    )
