"""Builds the objective that a config names."""

import copy
from typing import Any

from ml_collections import ConfigDict

from mdlm.core.plugins import construct, is_plugin, load_plugin, users_code
from mdlm.data.tokenizers import Tokenizer
from mdlm.objectives.base import Configurable, Objective
from mdlm.objectives.block import Block, NextToken
from mdlm.objectives.drafting import Drafting
from mdlm.objectives.dropout import PromptDropout
from mdlm.objectives.edit import Edit
from mdlm.objectives.grpo import Grpo
from mdlm.objectives.masked import Masked
from mdlm.objectives.progressive import Progressive
from mdlm.objectives.reflective import Reflective
from mdlm.objectives.rollouts import WithData
from mdlm.objectives.rounds import Rounds
from mdlm.objectives.trajectory import Trajectory
from mdlm.objectives.uniform import Uniform
from mdlm.objectives.users import UsersObjective, users_schedule
from mdlm.objectives.wedlm import Wedlm

OBJECTIVES: dict[str, type] = {
    "masked": Masked,
    "reflective": Reflective,
    "uniform": Uniform,
    "edit": Edit,
    "ar": NextToken,
    "wedlm": Wedlm,
    "drafter": Drafting,
    "progressive": Progressive,
    "trajectory": Trajectory,
    "grpo": Grpo,
}


def built_in_class(config: ConfigDict) -> type[Configurable]:
    """Like `objective_class`, but never imports a user's objective, and gives it the defaults."""
    kind = OBJECTIVES.get(config.objective.name, Configurable)
    return kind if issubclass(kind, Configurable) else Configurable


def objective_class(config: ConfigDict) -> type[Configurable]:
    """Returns the objective's class, or `Configurable` (the defaults) if it is not a subclass."""
    if not is_plugin(config.objective.name):
        return built_in_class(config)
    kind = load_plugin(config.objective.name)
    return kind if isinstance(kind, type) and issubclass(kind, Configurable) else Configurable


def trained_noise(config: ConfigDict) -> str:
    return config.objective.get("noise") or built_in_class(config).noise


def trained_abilities(config: ConfigDict) -> frozenset[str]:
    """Returns the `Denoiser` abilities that a model gains from its training."""
    own = config.objective.get("abilities") or built_in_class(config).abilities(config)
    return frozenset([*own, *["next_token"] * config.objective.next_token])


def build(kind: Any, config: ConfigDict, tokenizer: Tokenizer) -> Any:
    """Builds the class `kind`, filling its parameters by name from the config and tokenizer."""
    values = {
        **config.objective,
        "block_size": config.model.block_size,
        "updates": config.rollout.updates,
        "mask_id": tokenizer.mask_id,
        "vocab_size": tokenizer.size,
        "unused": tokenizer.unused,
        "banned": (*tokenizer.stops, *tokenizer.unused),
        **(kind.settings(config) if hasattr(kind, "settings") else {}),
    }
    if is_plugin(name := config.objective.schedule):
        values["schedule"] = users_schedule(name, dict(config.get("schedule", {})))
    return construct(kind, values)


def make_objective(config: ConfigDict, tokenizer: Tokenizer) -> Objective:
    """Builds the named objective, with the block, data and prompt-dropout wrappers it needs."""
    section, named = config.objective, objective_class(config)

    def over_blocks(loss: Objective) -> Objective:
        if not config.model.block_size or named.noise == "none":
            return loss
        return Block(diffusion=loss, diffusion_weight=section.diffusion_weight)

    objective: Objective
    if is_plugin(section.name):
        with users_code(section.name):
            own = build(load_plugin(section.name), config, tokenizer)
        objective = UsersObjective(section.name, own)
    else:
        objective = build(OBJECTIVES[section.name], config, tokenizer)
    objective = objective if named.decodes else over_blocks(objective)
    if section.data_weight:
        ordinary = over_blocks(build(Masked, config, tokenizer))
        objective = WithData(objective=objective, ordinary=ordinary, weight=section.data_weight)
    if rate := section.prompt_dropout:
        kept, mask_id = tokenizer.roles.frame, tokenizer.mask_id
        objective = PromptDropout(objective=objective, rate=rate, mask_id=mask_id, kept=kept)
    return objective


def rounds_of(config: ConfigDict) -> Rounds | None:
    return objective_class(config).schedule_rounds(config)


def config_at(config: ConfigDict, step: int) -> ConfigDict:
    """Returns the config with the sampler's `steps` set for the distillation round at `step`."""
    if rounds := built_in_class(config).schedule_rounds(config):
        config = copy.deepcopy(config)
        name = config.sampler.name
        config.sampler[name] = {**config.sampler.get(name, {}), "steps": rounds.steps(step)}
    return config
