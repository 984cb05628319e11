"""Character-level text8. Set `data.path` to the file; its last 10M characters are held out."""

from ml_collections import ConfigDict

from mdlm.configs import papers

VARIANTS = papers.VARIANTS


def get_config(variant: str = "") -> ConfigDict:
    config = papers.mdlm_small(variant)
    config.data.update(tokenizer="chars", length=256, held_out=0.1)
    return config
