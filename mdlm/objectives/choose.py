"""From a config to its objective."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from mdlm.data.tokenizers import Tokenizer
from mdlm.objectives import Objective
from mdlm.objectives.block import Block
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

DIFFUSIONS = {"masked": Masked, "reflective": Reflective, "uniform": Uniform, "edit": Edit}
_POST_TRAINING = {"progressive": Progressive, "trajectory": Trajectory, "grpo": Grpo}


def build(kind: Any, config: ConfigDict, tokenizer: Tokenizer) -> Any:
    known = {
        **config.objective,
        "block_size": config.model.block_size,
        "mask_id": tokenizer.mask_id,
        "vocab_size": tokenizer.size,
        "unused": tokenizer.unused,
        "banned": (*tokenizer.stops, *tokenizer.unused),
        "rounds": Rounds.of(config),
        "updates": config.rollout.updates,
        "span": teachers_block(config) or config.objective.span,
        "in_blocks": teachers_block(config) > 0,
    }
    return kind(**{field.name: known[field.name] for field in dataclasses.fields(kind)})


def teachers_block(config: ConfigDict) -> int:
    """The positions that a trajectory finishes before the next ones. 0 is any order."""
    return config.model.block_size or config.objective.span * config.objective.in_blocks


def make_objective(config: ConfigDict, tokenizer: Tokenizer) -> Objective:
    objective, rate = _chosen(config, tokenizer), config.objective.prompt_dropout
    if not rate:
        return objective
    kept = tokenizer.roles.frame
    return PromptDropout(objective=objective, rate=rate, mask_id=tokenizer.mask_id, kept=kept)


def _chosen(config: ConfigDict, tokenizer: Tokenizer) -> Objective:
    section = config.objective
    if section.name == "ar":
        return Block(diffusion=None)
    ordinary = build(DIFFUSIONS.get(section.name, Masked), config, tokenizer)
    if config.model.block_size:
        ordinary = Block(diffusion=ordinary, diffusion_weight=section.diffusion_weight)
    if section.name in DIFFUSIONS:
        return ordinary
    objective = build(_POST_TRAINING[section.name], config, tokenizer)
    if not section.data_weight:
        return objective
    return WithData(objective=objective, ordinary=ordinary, weight=section.data_weight)


def what_it_teaches(section: ConfigDict) -> tuple[str, frozenset[str]]:
    """The `noise` and the `abilities` of a `Denoiser` that is trained by this objective."""
    taught = {
        "reflect": section.name == "reflective",
        "edit": section.name == "edit",
        "next_token": section.next_token,
        "posterior": section.name == "uniform" and section.uniform_loss == "cross_entropy",
    }
    noise = {"uniform": "uniform", "ar": "none"}.get(section.name, "mask")
    return noise, frozenset(name for name, holds in taught.items() if holds)
