"""MDLM's small model and optimizer (arXiv 2406.07524), shared by the standard corpus recipes."""

from ml_collections import ConfigDict

from mdlm.configs import base, kinds

VARIANTS = ("block", "ar")


def mdlm_small(variant: str) -> ConfigDict:
    config = base.get_config()
    config.model.update(width=768, layers=12, heads=12, mlp_width=3072, gated=False, dropout=0.1)
    config.model.update(norm="layer", norm_eps=1e-5, activation="gelu_tanh", biases=("mlp", "head"))
    config.optimizer.update(name="adamw", learning_rate=3e-4, beta2=0.999, warmup_steps=2500)
    config.optimizer.update(cooldown=0.0, ema=0.9999)
    config.train.update(steps=1_000_000, batch_size=512, log_every=100, validation_rows=2048)
    config.train.update(validate_every=10_000, checkpoint_every=10_000)
    config.sampler.update(name="ancestral", temperature=1.0)
    kinds.set_kind(config, variant)
    return config
