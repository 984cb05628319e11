"""The llama.cpp baseline: our weights written as GGUF, and a greedy loop over its C interface."""

import ctypes
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np
from jaxtyping import Float

from mdlm.eval.bench.setup import Skipped
from mdlm.eval.bench.timing import CORES
from mdlm.model.layers import layer_spec
from mdlm.model.params import params_of
from mdlm.model.transformer import Transformer

_NAMES = {
    **{"embedding": "token_embd", "norm.scale": "output_norm", "head": "output"},
    **{"layers.attention_norm.scale": "attn_norm", "layers.mlp_norm.scale": "ffn_norm"},
    **{f"layers.{x}.kernel": f"attn_{x[0]}" for x in ("query", "key", "value")},
    **{f"layers.{x}.kernel": f"ffn_{x}" for x in ("gate", "up", "down")},
    "layers.output.kernel": "attn_output",
}
_CONTEXT = 512
_silence = llama.llama_log_callback(lambda *_: None)


def write_gguf(model: Transformer, path: Path, kind: str) -> None:
    """Writes a Llama model without its tokenizer. `kind` is F16, BF16 or Q8_0."""
    config, params = model.config, params_of(model)
    params.pop("first", None)
    if params.keys() - _NAMES.keys() or config.rope_scaling or config.activation != "silu":
        raise Skipped("it is compared with llama.cpp only on a plain Llama architecture")
    heads, writer = layer_spec(config, 0).attention, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.window)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_block_count(config.layers)
    writer.add_head_count(heads.heads)
    writer.add_head_count_kv(heads.kv_heads)
    writer.add_key_length(heads.head_width)
    writer.add_value_length(heads.head_width)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rope_base)

    def add(name: str, x: Float[np.ndarray, "..."]) -> None:
        if name.endswith(("attn_q", "attn_k")):  # llama.cpp rotates neighbours, and we halves.
            x = x.reshape(-1, 2, heads.head_width // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        stored = gguf.GGMLQuantizationType[kind if x.ndim == 2 else "F32"]
        data = gguf.quantize(np.ascontiguousarray(x), stored)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=stored)

    for name, weight in params.items():
        x = np.asarray(weight, np.float32)
        if name.startswith("layers."):
            for index, layer in enumerate(x):
                add(f"blk.{index}.{_NAMES[name]}", layer.T)
        else:
            add(_NAMES[name], x.T if name == "head" else x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    """One model in llama.cpp, with or without its flash attention."""

    def __init__(self, path: Path, flash: bool) -> None:
        llama.llama_log_set(_silence, ctypes.c_void_p())
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        if not model:
            raise RuntimeError("llama.cpp cannot load the model")
        weakref.finalize(self, llama.llama_model_free, model)
        options = llama.llama_context_default_params()
        options.n_ctx, options.flash_attn_type = _CONTEXT, int(flash)
        options.n_threads = options.n_threads_batch = CORES
        if not (context := llama.llama_init_from_model(model, options)):
            raise RuntimeError("llama.cpp cannot run the model")
        weakref.finalize(self, llama.llama_free, context)
        self._context = context
        self._size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def logits(self, tokens: Sequence[int], anew: bool) -> Float[np.ndarray, " V"]:
        """Reads `tokens` into the cache, which `anew` empties first. Returns the last's logits."""
        if anew:
            llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        ids = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(self._context, llama.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError("llama.cpp cannot decode the tokens")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, -1), [self._size])

    def generate(self, prompt: Sequence[int], count: int, banned: Sequence[int]) -> list[int]:
        tokens: list[int] = []
        for _ in range(count):
            logits = self.logits(tokens[-1:] or prompt, anew=not tokens)
            logits[[*banned]] = -np.inf
            tokens.append(int(logits.argmax()))
        return tokens


def modes(model: Transformer, kinds: Sequence[str]) -> dict[str, Llama]:
    loaded = {}
    with tempfile.TemporaryDirectory() as scratch:
        for kind in kinds:
            write_gguf(model, path := Path(scratch, f"{kind}.gguf"), kind)
            loaded[f"llama.cpp {kind}"] = Llama(path, flash=False)
            loaded[f"llama.cpp {kind} flash"] = Llama(path, flash=True)
    return loaded
