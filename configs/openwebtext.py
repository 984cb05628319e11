"""OpenWebText with GPT-2's tokenizer, packed and split as in the MDLM paper."""

from ml_collections import ConfigDict

from mdlm.configs import papers

VARIANTS = papers.VARIANTS


def get_config(variant: str = "") -> ConfigDict:
    config = papers.mdlm_small(variant)
    source = "hf:Skylion007/openwebtext,split=train"
    config.data.update(path=f"{source}[:-100000]", validation_path=f"{source}[-100000:]")
    config.data.update(tokenizer="hf:openai-community/gpt2", length=1024, packing="mdlm")
    return config
