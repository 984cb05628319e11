"""Converts between each model family's `config.json` and our `model` config fields."""

from collections.abc import Mapping
from typing import Any

from mdlm.core.errors import InputError

Fields = dict[str, Any]

_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh"}
_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}
_SHAPE = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
}
_GPT2_SHAPE = {"width": "n_embd", "layers": "n_layer", "heads": "n_head"}
_LLADA_SHAPE = {"width": "d_model", "layers": "n_layers", "heads": "n_heads"}
_LLAMA3 = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"


def require(config: Mapping[str, Any], **supported: Any) -> None:
    """Raises `InputError` if a field has an unsupported value. Absent or null fields pass."""
    for field, value in supported.items():
        if config.get(field) is not None and config[field] != value:
            raise InputError(f"{field}={config[field]!r:.80} is not supported")


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise InputError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


def _their_activation(model: Fields) -> str:
    return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == model["activation"])


def _rope(config: Mapping[str, Any], rope: Mapping[str, Any] | None, base: float) -> Fields:
    rope = {**(config.get("rope_scaling") or {}), **(rope or {})}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise InputError(f"rope_scaling of the type {kind!r} is not supported")
    require({**config, **rope}, partial_rotary_factor=1)
    scaling = tuple(float(rope[key]) for key in _LLAMA3) if kind == "llama3" else ()
    return {"rope_base": rope.get("rope_theta", base), "rope_scaling": scaling}


def _biases(**present: Any) -> tuple[str, ...]:
    return tuple(part for part, has in present.items() if has)


def read_llama(config: Mapping[str, Any]) -> Fields:
    """Reads a Llama config, and also Qwen3, Qwen2 and Dream (the last two have QKV biases)."""
    kind, attention = config["model_type"].removeprefix("a2d-"), config.get("attention_bias")
    full = ["full_attention"] * config["num_hidden_layers"]
    require(config, use_sliding_window=False, rope_interleaved=False, layer_types=full)
    qkv = attention or kind in ("qwen2", "Dream")
    return {
        **{ours: config[theirs] for ours, theirs in _SHAPE.items()},
        **_rope(config, config.get("rope_parameters"), config.get("rope_theta", 10_000.0)),
        "kv_heads": config.get("num_key_value_heads") or 0,
        "head_width": config.get("head_dim") or (128 if kind == "qwen3" else 0),
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "activation": _activation(config.get("hidden_act", "silu")),
        "biases": _biases(qkv=qkv, output=attention, mlp=config.get("mlp_bias")),
        "tied": config.get("tie_word_embeddings", False),
        "qk_norm": kind == "qwen3",
        "shift": kind == "Dream",
    }


def write_llama(model: Fields) -> Fields:
    scaling = dict(zip(_LLAMA3, model["rope_scaling"], strict=False))
    if scaling:
        scaling |= {"rope_type": "llama3", _LLAMA3[-1]: int(scaling[_LLAMA3[-1]])}
    return {
        **{theirs: model[ours] for ours, theirs in _SHAPE.items()},
        "num_key_value_heads": model["kv_heads"],
        "head_dim": model["head_width"],
        "rms_norm_eps": model["norm_eps"],
        "hidden_act": _their_activation(model),
        "attention_bias": "output" in model["biases"],
        "mlp_bias": "mlp" in model["biases"],
        "tie_word_embeddings": model["tied"],
        "rope_theta": model["rope_base"],
        "rope_scaling": scaling or None,
    }


def read_modernbert(config: Mapping[str, Any]) -> Fields:
    every, layers = config.get("global_attn_every_n_layers", 3), config["num_hidden_layers"]
    if kinds := config.get("layer_types"):
        every = [*kinds[1:], "full_attention"].index("full_attention") + 1
    pattern = ["sliding_attention" if i % every else "full_attention" for i in range(layers)]
    activation = config.get("hidden_activation", "gelu")
    require(config, layer_types=pattern, classifier_bias=False, norm_bias=False, rope_scaling=None)
    require({"classifier_activation": "gelu", **config}, classifier_activation=activation)
    ropes, attention = config.get("rope_parameters") or {}, config.get("attention_bias")
    wide = _rope(config, ropes.get("full_attention"), config.get("global_rope_theta", 160_000.0))
    local = _rope(config, ropes.get("sliding_attention"), config.get("local_rope_theta", 10_000.0))
    require({"rope_scaling": local["rope_scaling"]}, rope_scaling=())
    mlp, head = config.get("mlp_bias"), config.get("decoder_bias", True)
    return {
        **{ours: config[theirs] for ours, theirs in _SHAPE.items()},
        **wide,
        "local_rope_base": local["rope_base"] or wide["rope_base"],
        "local_reach": config.get("local_attention", 128) // 2,
        "global_every": min(every, layers),
        "norm": "layer",
        "norm_eps": config.get("norm_eps", 1e-5),
        "activation": _activation(activation),
        "biases": _biases(qkv=attention, output=attention, mlp=mlp, head=head),
        "tied": config.get("tie_word_embeddings", True),
        "embedding_norm": True,
        "head_mlp": True,
    }


def write_modernbert(model: Fields) -> Fields:
    return {
        **{theirs: model[ours] for ours, theirs in _SHAPE.items()},
        "global_rope_theta": model["rope_base"],
        "local_rope_theta": model["local_rope_base"],
        "local_attention": 2 * model["local_reach"],
        "global_attn_every_n_layers": model["global_every"],
        "norm_eps": model["norm_eps"],
        **dict.fromkeys(["hidden_activation", "classifier_activation"], _their_activation(model)),
        "attention_bias": "qkv" in model["biases"],
        "mlp_bias": "mlp" in model["biases"],
        "decoder_bias": "head" in model["biases"],
        "tie_word_embeddings": model["tied"],
    }


def read_gpt2(config: Mapping[str, Any]) -> Fields:
    require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    require(config, add_cross_attention=False)
    return {
        **{ours: config[theirs] for ours, theirs in _GPT2_SHAPE.items()},
        "mlp_width": config.get("n_inner") or 4 * config["n_embd"],
        "learned_positions": config["n_positions"],
        "norm": "layer",
        "norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "activation": _activation(config.get("activation_function", "gelu_new")),
        "gated": False,
        "biases": ("qkv", "output", "mlp", "norm"),
        "tied": config.get("tie_word_embeddings", True),
    }


def write_gpt2(model: Fields) -> Fields:
    return {
        **{theirs: model[ours] for ours, theirs in _GPT2_SHAPE.items()},
        "n_inner": model["mlp_width"],
        "n_positions": model["learned_positions"],
        "layer_norm_epsilon": model["norm_eps"],
        "activation_function": _their_activation(model),
        "tie_word_embeddings": model["tied"],
    }


def read_llada(config: Mapping[str, Any]) -> Fields:
    # LLaDA's config class has OLMo's defaults, which differ from the published models' values.
    olmo = {"block_type": "sequential", "layer_norm_type": "default", "activation_type": "swiglu"}
    config = {**olmo, "rope": False, **config}
    require(config, block_type="llama", layer_norm_type="rms", activation_type="silu", rope=True)
    absent = "alibi", "attention_layer_norm", "input_emb_norm", "scale_logits", "include_bias"
    require(
        config, **dict.fromkeys([*absent, "bias_for_layer_norm", "multi_query_attention"], False)
    )
    require(config, layer_norm_with_affine=True, block_group_size=1, clip_qkv=None)
    return {
        **{ours: config[theirs] for ours, theirs in _LLADA_SHAPE.items()},
        **_rope(config, None, config.get("rope_theta", 10_000.0)),
        "kv_heads": config.get("n_kv_heads") or 0,
        "mlp_width": config.get("mlp_hidden_size") or config["mlp_ratio"] * config["d_model"],
        "norm_eps": config.get("rms_norm_eps", 1e-5),
        "biases": _biases(qkv=config.get("include_qkv_bias")),
        "tied": config.get("weight_tying", True),
    }
