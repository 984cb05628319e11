"""The One Billion Word benchmark with BERT's tokenizer. Each sentence attends only to itself."""

from ml_collections import ConfigDict

from mdlm.configs import papers

VARIANTS = papers.VARIANTS


def get_config(variant: str = "") -> ConfigDict:
    config = papers.mdlm_small(variant)
    source = "hf:billion-word-benchmark/lm1b,revision=refs/convert/parquet"
    config.data.update(path=source, validation_path=f"{source},split=test", length=128)
    config.data.update(tokenizer="hf:google-bert/bert-base-uncased", lossy=True)
    return config
