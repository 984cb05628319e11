"""Validates a training config before anything is compiled or written."""

import math
from collections.abc import Collection

from ml_collections import ConfigDict

from mdlm import tasks
from mdlm.checkpoints.run_folder import Run, model_config
from mdlm.core.config import Require, flatten
from mdlm.core.errors import InputError
from mdlm.inference.generation import LanguageModel, make_sampler
from mdlm.inference.samplers import check_recipe
from mdlm.model.config import BIASES
from mdlm.model.params import abstract_model
from mdlm.model.parts import ACTIVATIONS
from mdlm.objectives import OPTIONS
from mdlm.objectives.choose import OBJECTIVES, objective_class
from mdlm.sampling.schedules import SCHEDULES
from mdlm.tasks import Source
from mdlm.training.rollouts import rollout_sampler

_CHOICES: dict[str, Collection[str]] = {
    "data.kind": tuple(tasks.names()),
    "data.packing": ("documents", "mdlm"),
    "model.norm": ("rms", "layer"),
    "model.activation": tuple(ACTIVATIONS),
    "model.dtype": ("auto", "float32", "bfloat16"),
    "objective.name": OBJECTIVES.keys(),
    "objective.divergence": ("reverse", "forward"),
    "objective.uniform_loss": ("bound", "cross_entropy"),
    "objective.wrong_tokens": ("uniform", "model"),
    "objective.schedule": tuple(SCHEDULES),
    "optimizer.name": ("adamw", "muon"),
}
_POSITIVE = {
    *("data.length", "data.grids", "data.problems", "objective.min_t", "mesh.tensor"),
    *("model.width", "model.layers", "model.heads", "model.mlp_width", "model.rope_base"),
    *("model.global_every", "model.local_rope_base", "model.norm_eps"),
    *("train.steps", "train.batch_size", "train.accumulation", "train.validation_rows"),
    *("train.log_every", "train.checkpoint_every", "rollout.updates"),
}


def check_config(config: ConfigDict, reads_data: bool = True) -> None:
    fields = flatten(config)

    def require(holds: object, field: str, fix: str) -> None:
        if not holds:
            shown = repr(fields[field])[:60]
            raise InputError(f"{field} is {shown}; set --config.{field} to {fix}")

    for field, choices in _CHOICES.items():
        require(fields[field] in choices, field, f"one of {', '.join(choices)}")
    for field, value in fields.items():
        if type(value) in (int, float) and not field.startswith("sampler."):
            require(value > 0 or field not in _POSITIVE, field, "more than 0")
            require(0 <= value < math.inf, field, "a finite number of 0 or more")

    data, objective = config.data, config.objective
    require(config.seed < 2**31, "seed", "less than 2^31")
    task = tasks.task_of(config)
    if task.reads_files:
        require(data.path or not reads_data, "data.path", "a text file")
    else:
        require(not data.path, "data.path", "nothing, since the examples are generated")
    task.check(require)
    require(data.held_out < 1, "data.held_out", "less than 1")
    require(data.prompt_length < data.length, "data.prompt_length", "less than data.length")
    require(objective.min_t <= objective.max_t <= 1, "objective.max_t", "between min_t and 1")
    for field in ("objective.max_wrong", "objective.generation", "model.history_decay"):
        require(fields[field] <= 1, field, "1 or less")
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
    require(config.objective.prompt_dropout <= 1, "objective.prompt_dropout", "1 or less")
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
        make_sampler(model, None, {})
    except InputError as error:
        raise InputError(f"--config.sampler.name does not fit the model: {error}") from None
    writer = run.frozen_config if objective_class(config).distils else config
    try:
        if sampler := rollout_sampler(config, step=1):
            if sampler.committer.loop or sampler.revises:
                raise ValueError("it must fill each mask once, as confidence does")
            sampler.check(abstract_model(model_config(writer, run.tokenizer)))
    except ValueError as error:
        raise InputError(f"--config.rollout.sampler cannot write rollouts: {error}") from None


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
