"""Builds the objective that a config names."""

import copy

from ml_collections import ConfigDict

from mdlm.data.tokenizers import Tokenizer
from mdlm.objectives import Configurable, Objective, build
from mdlm.objectives.block import Block, NextToken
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

OBJECTIVES: dict[str, type] = {
    "masked": Masked,
    "reflective": Reflective,
    "uniform": Uniform,
    "edit": Edit,
    "ar": NextToken,
    "progressive": Progressive,
    "trajectory": Trajectory,
    "grpo": Grpo,
}


def objective_class(config: ConfigDict) -> type[Configurable]:
    """Returns the objective's class, or `Configurable` (the defaults) if it is not a subclass."""
    kind = OBJECTIVES.get(config.objective.name, Configurable)
    return kind if issubclass(kind, Configurable) else Configurable


def make_objective(config: ConfigDict, tokenizer: Tokenizer) -> Objective:
    """Builds the named objective, with the block, data and prompt-dropout wrappers it needs."""
    section, named = config.objective, objective_class(config)

    def over_blocks(loss: Objective) -> Objective:
        if not config.model.block_size or isinstance(loss, Block):
            return loss
        return Block(diffusion=loss, diffusion_weight=section.diffusion_weight)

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
    if rounds := rounds_of(config):
        config = copy.deepcopy(config)
        name = config.sampler.name
        config.sampler[name] = {**config.sampler.get(name, {}), "steps": rounds.steps(step)}
    return config
