"""Writes a folder in LLaDA-8B's published layout, with a stand-in tokenizer and random weights.

python tests/support/llada.py FOLDER [FIELD=VALUE ...]
"""

import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

EOS, MASK = 126_081, 126_336
CONFIG = {
    **{"model_type": "llada", "block_type": "llama", "layer_norm_type": "rms", "rope": True},
    **{"activation_type": "silu", "rope_theta": 500_000.0, "weight_tying": False},
    **{"d_model": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 32, "mlp_hidden_size": 12288},
    **{"vocab_size": 126_464, "embedding_size": 126_464, "max_sequence_length": 4096},
    **{"eos_token_id": EOS, "mask_token_id": MASK, "torch_dtype": "bfloat16"},
}
SMALL = {"d_model": 32, "n_layers": 2, "n_heads": 2, "n_kv_heads": 2, "mlp_hidden_size": 96}
CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}assistant:"


def write_description(folder, **fields):
    """The config and a tokenizer that reads text byte by byte, which is all a dry run needs."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | fields))
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    names += [f"Ġw{i}" for i in range(len(names), MASK + 1)]
    names[EOS], names[MASK] = "<|endoftext|>", "<|mdm_mask|>"
    inner = tokenizers.Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([names[EOS], names[MASK]])
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT}))
    return folder


def write_model(folder, shards=6, **fields):
    """With bfloat16 weights, made one shard at a time."""
    config, rng = CONFIG | fields, np.random.default_rng(0)
    width, mlp, vocab = config["d_model"], config["mlp_hidden_size"], config["embedding_size"]
    layer = dict.fromkeys(["q_proj", "k_proj", "v_proj", "attn_out"], (width, width))
    layer |= {"ff_proj": (mlp, width), "up_proj": (mlp, width), "ff_out": (width, mlp)}
    layer |= {"attn_norm": (width,), "ff_norm": (width,)}
    shapes = {f"blocks.{i}.{k}": x for i in range(config["n_layers"]) for k, x in layer.items()}
    shapes = {"wte": (vocab, width), **shapes, "ln_f": (width,), "ff_out": (vocab, width)}
    shapes = {f"model.transformer.{name}.weight": shape for name, shape in shapes.items()}

    def tensor(shape):
        if len(shape) == 1:
            return np.ones(shape, ml_dtypes.bfloat16)
        values = (rng.random(shape, np.float32) - 0.5) * (12 / shape[1]) ** 0.5
        return values.astype(ml_dtypes.bfloat16)

    write_description(folder, **fields)
    index = {}
    for number, names in enumerate(np.array_split([*shapes], shards), 1):
        file = f"model-{number:05}-of-{shards:05}.safetensors"
        safetensors.numpy.save_file({str(x): tensor(shapes[x]) for x in names}, folder / file)
        index |= dict.fromkeys(names.tolist(), file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


if __name__ == "__main__":
    given = (word.split("=") for word in sys.argv[2:])
    write_model(Path(sys.argv[1]), **{name: json.loads(value) for name, value in given})
