"""A small model of one text file, sized for a laptop's CPU. Set `data.path`.

The variants are in `kinds.py`. From a pretrained `init`, the settings in `pretrained.py` apply.
"""

from typing import Any

from ml_collections import ConfigDict

from mdlm.configs import base, kinds, pretrained, sizes

VARIANTS = (*kinds.VARIANTS, "lora", "edit", "wedlm", "drafter")


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config()
    config.data.length = 256
    config.model.update(width=96, layers=4, heads=3, mlp_width=192, unroll=True)
    config.train.update(steps=2400, batch_size=8, validate_every=600, checkpoint_every=600)
    config.sampler.update(name="ancestral", temperature=1.0, stop_last=True)
    kinds.set_kind(config, variant)
    if variant == "lora":
        config.model.lora_rank = 16
    if variant == "edit":
        config.objective.update(name="edit", generation=0.25)
        config.optimizer.learning_rate = 0.003
        config.sampler.update(name="edit", temperature=0.0)
    if variant == "wedlm":
        config.model.update(block_size=32, reordering=True)
        config.objective.update(name="wedlm", next_token=True)
        config.sampler.name = "wedlm"
    if variant == "drafter":
        config.model.update(block_size=1, unroll=False)
        config.drafter.layers = 1
        config.data.update(own_answers=128, answer_length=128, held_out=0.01, skip_long=True)
        config.objective.update(name="drafter", next_token=True)
        config.rollout.temperature = 0.0
        config.optimizer.update(learning_rate=0.003, warmup_steps=20)
        config.train.update(validation_rows=32, samples=0, log_every=20, checkpoint_every=200)
        config.sampler.update(name="speculative", temperature=0.0, stop_last=False)
    return config


def settings_for_parent(
    config: ConfigDict, parent: ConfigDict, new_noise: str | None
) -> dict[str, Any]:
    """Returns the fields that change when the run starts from the model that `parent` trained."""
    if config.drafter.layers:  # The parent is frozen, and the drafter is new.
        return {}
    fields = pretrained.settings(config, new_noise) if parent.data.tokenizer == "pretrained" else {}
    memory = sizes.memory_settings(parent.model.width, config.model.lora_rank > 0)
    return fields | ({} if config.size else memory)
