"""From a config to its objective."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from mdlm.data.tokenizers import Tokenizer
from mdlm.objectives import Objective
from mdlm.objectives.block import Block
from mdlm.objectives.masked import Masked
from mdlm.objectives.reflective import Reflective
from mdlm.objectives.uniform import Uniform

DIFFUSIONS = {"masked": Masked, "reflective": Reflective, "uniform": Uniform}


def build(kind: Any, config: ConfigDict, tokenizer: Tokenizer) -> Any:
    known = {
        **config.objective,
        "block_size": config.model.block_size,
        "mask_id": tokenizer.mask_id,
        "unused": tokenizer.unused,
        "banned": (tokenizer.eos_id, *tokenizer.unused),
    }
    return kind(**{field.name: known[field.name] for field in dataclasses.fields(kind)})


def make_objective(config: ConfigDict, tokenizer: Tokenizer) -> Objective:
    section = config.objective
    if section.name == "ar":
        return Block(diffusion=None)
    diffusion = build(DIFFUSIONS[section.name], config, tokenizer)
    if not config.model.block_size:
        return diffusion
    return Block(diffusion=diffusion, diffusion_weight=section.diffusion_weight)


def what_it_teaches(section: ConfigDict) -> tuple[str, frozenset[str]]:
    """The `noise` and the `abilities` of a `Denoiser` that is trained by this objective."""
    taught = {
        "reflect": section.name == "reflective",
        "next_token": section.next_token,
        "posterior": section.name == "uniform" and section.uniform_loss == "cross_entropy",
    }
    noise = {"uniform": "uniform", "ar": "none"}.get(section.name, "mask")
    return noise, frozenset(name for name, holds in taught.items() if holds)
