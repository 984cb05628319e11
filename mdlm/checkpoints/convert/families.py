"""The supported families of published models, with their config converters and tensor names."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mdlm.checkpoints.convert import configs
from mdlm.checkpoints.convert.configs import Fields


class Place(NamedTuple):
    """The location in a checkpoint of one of our weights, or of one layer of a stacked weight."""

    name: str
    transposed: bool = False
    part: int = 0  # The index within a tensor that fuses `parts` weights along their last axis.
    parts: int = 1


class Family(NamedTuple):
    architecture: str
    causal: bool
    read: Callable[[Mapping[str, Any]], Fields]
    write: Callable[[Fields], Fields] | None
    layer: str  # The prefix of a layer's tensor names.
    modules: Mapping[str, Any]  # Maps our module names to theirs, or to (name, part, parts).
    transposed: bool = True  # Matrices are stored [out, in].
    optional_prefix: str = ""
    ignored: str = r".*\.rotary_emb\.inv_freq"  # Constants that some versions saved.

    def place(self, weight: str, layer: int | None) -> Place | None:
        """Returns where the family stores a weight, or None if it has no such tensor."""
        module, _, leaf = weight.rpartition(".")
        module, leaf = (module, leaf) if module else (leaf, "table")
        module, leaf = ("head", "bias") if weight == "head_bias" else (module, leaf)
        found = self.modules.get(module)
        first_norm = module == "layers.attention_norm" and layer == 0
        if found is None or (first_norm and "embedding_norm" in self.modules):
            return None
        name, *parts = (found,) if isinstance(found, str) else found
        name = name if layer is None else self.layer.format(layer) + name
        transposed = weight == "head" or (leaf == "kernel" and self.transposed)
        return Place(f"{name}.{'bias' if leaf == 'bias' else 'weight'}", transposed, *parts)

    def ignores(self, name: str) -> bool:
        return bool(re.fullmatch(self.ignored, name))


def _modules(top: dict[str, str], **layer: Any) -> dict[str, Any]:
    return top | {f"layers.{name}": theirs for name, theirs in layer.items()}


_LLAMA = _modules(
    {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    attention_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
    **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "output")},
    **{f"{name}_norm": f"self_attn.{name[0]}_norm" for name in ("query", "key")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
)
_MODERNBERT = _modules(
    {
        "embedding": "model.embeddings.tok_embeddings",
        "embedding_norm": "model.embeddings.norm",
        "norm": "model.final_norm",
        "head_mlp.dense": "head.dense",
        "head_mlp.norm": "head.norm",
        "head": "decoder",
    },
    attention_norm="attn_norm",
    **{name: ("attn.Wqkv", i, 3) for i, name in enumerate(["query", "key", "value"])},
    output="attn.Wo",
    mlp_norm="mlp_norm",
    gate=("mlp.Wi", 0, 2),
    up=("mlp.Wi", 1, 2),
    down="mlp.Wo",
)
_GPT2 = _modules(
    {
        "embedding": "transformer.wte",
        "positions": "transformer.wpe",
        "norm": "transformer.ln_f",
        "head": "lm_head",
    },
    attention_norm="ln_1",
    **{name: ("attn.c_attn", i, 3) for i, name in enumerate(["query", "key", "value"])},
    output="attn.c_proj",
    mlp_norm="ln_2",
    up="mlp.c_fc",
    down="mlp.c_proj",
)
_LLADA = _modules(
    {
        "embedding": "model.transformer.wte",
        "norm": "model.transformer.ln_f",
        "head": "model.transformer.ff_out",
    },
    attention_norm="attn_norm",
    **{name: f"{name[0]}_proj" for name in ("query", "key", "value")},
    output="attn_out",
    mlp_norm="ff_norm",
    gate="ff_proj",
    up="up_proj",
    down="ff_out",
)


def _llama(architecture: str, causal: bool) -> Family:
    converters = configs.read_llama, configs.write_llama
    return Family(architecture, causal, *converters, "model.layers.{}.", _LLAMA)


# Families by `model_type`. The a2d types are dllm's versions with bidirectional attention.
FAMILIES = {
    **{name.lower(): _llama(f"{name}ForCausalLM", True) for name in ("Llama", "Qwen2", "Qwen3")},
    **{
        f"a2d-{name.lower()}": _llama(f"A2D{name}LMHeadModel", False)
        for name in ("Llama", "Qwen2", "Qwen3")
    },
    "Dream": _llama("DreamModel", False),
    "modernbert": Family(
        "ModernBertForMaskedLM",
        False,
        *(configs.read_modernbert, configs.write_modernbert),
        *("model.layers.{}.", _MODERNBERT),
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        True,
        *(configs.read_gpt2, configs.write_gpt2),
        *("transformer.h.{}.", _GPT2),
        transposed=False,
        optional_prefix="transformer.",
        ignored=r".*\.attn\.(masked_)?bias",
    ),
    "llada": Family(
        "LLaDAModelLM", False, configs.read_llada, None, "model.transformer.blocks.{}.", _LLADA
    ),
}
# The fallback for an export that matches no family. It keeps our own tensor names.
OURS = Family("Mdlm", False, lambda config: {}, lambda model: {}, "", {})
