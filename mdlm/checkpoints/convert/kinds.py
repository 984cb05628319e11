"""Decides whether a published model is autoregressive, full-sequence or a block model.

`model_type` does not always say. DiffuLLaMA's is `llama`, and dllm gives its MDLM and BD3LM models
the same one. So the fields `is_causal`, `block_size` and `right_shift_logits` of `config.json` are
read first, and then the model's name. A guess is reported on stderr.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mdlm.checkpoints.convert.configs import Fields
from mdlm.checkpoints.convert.families import FAMILIES
from mdlm.core.errors import InputError
from mdlm.core.progress import say_once
from mdlm.data.tokenizers import Tokenizer

_CAUSAL = {
    "model.block_size": 1,
    "objective.name": "ar",
    "objective.next_token": True,
    "sampler.name": "ar",
}
# The defaults of Dream's eval/eval.py (github.com/DreamLM/Dream).
_DREAM = {
    "sampler.confidence.order": "entropy",
    "sampler.confidence.quota": "dream",
    "sampler.confidence.rank_tempered": True,
}
# The defaults of inf_diffullama.py, and the mask of its training code (HKUNLP/DiffuLLaMA).
_DIFFULLAMA = {
    "sampler.name": "ancestral",
    "sampler.ancestral.steps": 64,
    "sampler.ancestral.temperature": 0.9,
    "sampler.ancestral.top_p": 0.9,
}
_DIFFULLAMA_CONFIG = {"is_causal": False, "right_shift_logits": True, "mask_token_id": 811}
_DLLM_BLOCK_SIZE = 32  # The default of dllm's BD3LM training and sampling scripts.


def with_known_fields(name: str | Path, config: Mapping[str, Any]) -> Fields:
    """Adds to a `config.json` the fields that follow from the model's name."""
    kind = config["model_type"]
    if _is_diffullama(name, config):
        if "is_causal" not in config and not str(name).startswith("hf:diffusionfamily/"):
            say_once(
                f"{name} is loaded as DiffuLLaMA because of its name; set `is_causal` in its "
                "config.json to true if it is autoregressive, or to false"
            )
        return {**_DIFFULLAMA_CONFIG, **config}
    if kind.startswith("a2d-") and "block_size" not in config:
        size = _DLLM_BLOCK_SIZE if "bd3lm" in str(name).lower() else 0
        if not str(name).startswith("hf:dllm-hub/"):  # dllm's own names say which kind it is.
            guess = f"a block model with blocks of {size}" if size else "a full-sequence model"
            say_once(
                f"{name} is loaded as {guess}, which its files do not confirm; set `block_size` "
                "in its config.json to that of its BD3LM training, or to 0 for MDLM"
            )
        return {**config, "block_size": size}
    return {**config}


def kind_fields(name: str | Path, config: Mapping[str, Any], tokenizer: Tokenizer) -> Fields:
    """Returns the config fields that set the kind of model and its default sampler."""
    kind = config["model_type"]
    if FAMILIES[kind].causal and _field(name, config, "is_causal", True):
        if tokenizer.mask_id < config.get("vocab_size", 0) and "is_causal" not in config:
            say_once(
                f"{name} has a mask token, but is loaded as an autoregressive model; set "
                "`is_causal` in its config.json to false if it is a diffusion model, or to true"
            )
        return _CAUSAL
    block_size = _field(name, config, "block_size", 0) if kind.startswith("a2d-") else 0
    shift = _field(name, config, "right_shift_logits", kind == "Dream")
    if block_size and shift:
        raise InputError(
            f"{name} is a block model with right_shift_logits, which is not supported; "
            "use another model"
        )
    fields: Fields = {"model.block_size": block_size, "model.shift": shift}
    # No published sampler delays stop tokens. A plain encoder has no published sampler to match.
    encoder = kind == "modernbert" and not tokenizer.chat_template
    fields |= {"sampler.name": "confidence", "sampler.stop_last": encoder}
    # At their size, logits for the whole window would not fit in memory.
    if kind in ("llada", "Dream"):
        fields["sampler.asrd.scope"] = "block"
    fields |= _DREAM if kind == "Dream" else {}
    return fields | (_DIFFULLAMA if _is_diffullama(name, config) else {})


def _is_diffullama(name: str | Path, config: Mapping[str, Any]) -> bool:
    """Detects DiffuLLaMA by name. Parent folders do not count, as one may be the authors' repo."""
    # "models--" marks the Hub's cache.
    from_hub = str(name).startswith("hf:") or "models--" in str(name)
    own = str(name) if from_hub else Path(name).resolve().name
    named = config["model_type"] == "llama" and "diffullama" in own.lower()
    return named and not config.get("is_causal")


def _field(name: str | Path, config: Mapping[str, Any], field: str, default: Any) -> Any:
    value = config.get(field, default)
    if type(value) is not type(default) or value < 0:
        expected = "true or false" if isinstance(default, bool) else "a whole number"
        raise InputError(f"the config.json of {name} has {field}={value!r}; set it to {expected}")
    return value
