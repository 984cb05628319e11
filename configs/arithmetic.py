"""Sums with their working, learnt from prompt to answer. The variants are in `kinds.py`."""

from ml_collections import ConfigDict

from mdlm.configs import base, kinds
from mdlm.data.arithmetic import LENGTH

VARIANTS = kinds.VARIANTS


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config()
    config.data.update(kind="arithmetic", length=LENGTH, problems=50_000)
    config.model.update(width=64, layers=4, heads=4, mlp_width=128, unroll=True)
    config.train.update(steps=3000, batch_size=16, validate_every=1000, checkpoint_every=1000)
    config.sampler.update(name="confidence", stop_last=True)
    kinds.set_kind(config, variant)
    return config
