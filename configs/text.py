"""A small model of one text file, sized for a laptop's CPU. Set `data.path`."""

from ml_collections import ConfigDict

from mdlm.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.unroll = True
    config.sampler.update(name="ancestral", temperature=1.0, stop_last=True)
    return config
