"""Refuses a training config that cannot work, before anything is compiled or written."""

import math
from collections.abc import Callable

from ml_collections import ConfigDict

from mdlm.checkpoints.run_folder import Run, model_config
from mdlm.core.config import flatten
from mdlm.core.errors import InputError
from mdlm.inference.generation import LanguageModel, make_sampler
from mdlm.inference.samplers import check_recipe
from mdlm.model.config import BIASES
from mdlm.model.params import abstract_model
from mdlm.model.parts import ACTIVATIONS
from mdlm.objectives import DISTILLATIONS, POST_TRAINING
from mdlm.objectives.choose import DIFFUSIONS
from mdlm.sampling.schedules import SCHEDULES
from mdlm.tasks import arithmetic, sudoku
from mdlm.training.rollouts import rollout_sampler
from mdlm.training.sources import Source

_CHOICES = {
    "data.kind": ("text", "sudoku", "arithmetic"),
    "data.packing": ("documents", "mdlm"),
    "model.norm": ("rms", "layer"),
    "model.activation": tuple(ACTIVATIONS),
    "model.dtype": ("auto", "float32", "bfloat16"),
    "objective.name": (*DIFFUSIONS, "ar", *POST_TRAINING),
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

    data, model, objective = config.data, config.model, config.objective
    require(config.seed < 2**31, "seed", "less than 2^31")
    if data.kind == "text":
        require(data.path or not reads_data, "data.path", "a text file")
    else:
        require(not data.path, "data.path", "nothing, since the examples are generated")
    if data.kind == "sudoku":
        require(data.length in sudoku.CELLS, "data.length", "81 or 16, the cells of a grid")
        require(data.blanks <= data.length, "data.blanks", f"{data.length} or fewer")
        causal = config.sampler.name in ("ar", "speculative")
        require(not causal, "sampler.name", "one that sees the clues after a blank")
    if data.kind == "arithmetic":
        require(1 <= data.largest_term <= 9, "data.largest_term", "1 to 9")
        require(data.length >= arithmetic.LENGTH, "data.length", f"{arithmetic.LENGTH} or more")
        require(not data.prompt_length, "data.prompt_length", "0, since each row has its prompt")
    require(data.held_out < 1, "data.held_out", "less than 1")
    require(data.prompt_length < data.length, "data.prompt_length", "less than data.length")
    require(objective.min_t <= objective.max_t <= 1, "objective.max_t", "between min_t and 1")
    reflective = objective.name == "reflective"
    require(config.init or not reflective, "init", "the run folder of the model to post-train")
    require(reflective or not model.history, "model.history", "false, or use a :reflect recipe")
    for field in ("objective.max_wrong", "objective.generation", "model.history_decay"):
        require(fields[field] <= 1, field, "1 or less")
    require(config.optimizer.ema < 1, "optimizer.ema", "less than 1")
    require(config.optimizer.cooldown <= 1, "optimizer.cooldown", "1 or less")
    require(config.optimizer.beta2 < 1, "optimizer.beta2", "less than 1")
    _check_architecture(config, require)
    _check_kind(config, require)
    _check_post_training(config, require)
    if objective.name == "grpo" and reads_data:  # A dry run scores nothing.
        rewarded = config.task.scorer or config.task.judge
        require(rewarded, "task.scorer", "the reward, as module:function")
    check_recipe(config.sampler.to_dict())


def _check_architecture(config: ConfigDict, require: Callable[[object, str, str], None]) -> None:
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
    if model.block_size or config.objective.name != "masked":
        require(
            not config.objective.anneal_steps,
            "objective.anneal_steps",
            "0, as it is for full-sequence masked training",
        )


def _check_kind(config: ConfigDict, require: Callable[[object, str, str], None]) -> None:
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
    if objective.name == "ar":
        require(objective.next_token, "objective.next_token", "true, the only loss of `ar`")
        require(not model.decoder_layers, "model.decoder_layers", "0, as `ar` has no noisy pass")
    elif not objective.next_token:
        require(objective.diffusion_weight == 1, "objective.diffusion_weight", "1, the only loss")
    if objective.name == "edit":
        fix = "0: only a full-sequence model sees what follows a gap"
        require(not model.block_size, "model.block_size", fix)
        require(not model.shift, "model.shift", "false, since a gap's spare slots lie in between")
    dropout = objective.prompt_dropout
    require(
        dropout <= (objective.name in ("masked", "ar")),
        "objective.prompt_dropout",
        "0, or up to 1 for masked and ar",
    )
    if objective.name == "uniform":
        require(objective.schedule == "linear", "objective.schedule", "linear, for uniform noise")
        require(objective.weighted, "objective.weighted", "true, and choose by uniform_loss")
    else:
        require(not model.self_conditioning, "model.self_conditioning", "false, or use :gemma")


def _check_post_training(config: ConfigDict, require: Callable[[object, str, str], None]) -> None:
    objective, rollout, task = config.objective, config.rollout, config.task
    name = objective.name
    require(not (task.scorer and task.judge), "task.scorer", "'', since the judge is a scorer")
    require(name in DISTILLATIONS or not config.teacher, "teacher", "'', or use a :distill recipe")
    if rollout.only_right:
        on_data = name == "progressive" and objective.teacher_steps
        decodes = name in DISTILLATIONS and not (on_data and config.sampler.name == "ancestral")
        require(
            decodes and task.scorer,
            "rollout.only_right",
            "false, as no teacher's whole answers are scored",
        )
    if name not in POST_TRAINING:
        require(not objective.data_weight, "objective.data_weight", "0, as it is the only loss")
        return
    require(config.init or config.teacher, "init", "the run folder of the model to post-train")
    if name == "progressive":
        counts = objective.rounds and all(
            type(n) is int and 0 < n < 2**24 for n in objective.rounds
        )
        require(counts, "objective.rounds", "the student's steps in each round, as in (16,8,4)")
        require(objective.round_steps, "objective.round_steps", "more than 0")
        scheduled = config.sampler.name in ("ancestral", "confidence")
        require(
            scheduled, "sampler.name", "ancestral or confidence, which take a set number of steps"
        )
    if name == "grpo":
        require(rollout.group >= 2, "rollout.group", "2 or more, to compare rewards in")
        require(rollout.temperature, "rollout.temperature", "more than 0, or a group is all alike")
        require(objective.prompt_mask < 1, "objective.prompt_mask", "less than 1")


def check_samplers(run: Run) -> None:
    """Refuses a recipe whose samplers do not fit the models that run them."""
    config = run.config
    try:
        model = LanguageModel(abstract_model(run.model_config), run.tokenizer, config)
        make_sampler(model, None, {})
    except InputError as error:
        raise InputError(f"--config.sampler.name does not fit the model: {error}") from None
    writer = run.frozen_config if config.objective.name in DISTILLATIONS else config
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
