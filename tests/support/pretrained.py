"""Tiny Hugging Face folders with random weights, and `transformers` as their oracle."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from commands import TEXT
from tokenizers import decoders, models, pre_tokenizers, trainers

from mdlm.data.rows import Batch

VOCAB, SPECIAL = 288, ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHAPE |= {"intermediate_size": 48, "max_position_embeddings": 128}
_GQA = _SHAPE | {"num_key_value_heads": 2, "rope_theta": 500.0}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "llama": _GQA | {"tie_word_embeddings": True, "rope_scaling": _LLAMA3, "mlp_bias": True},
    "qwen2": _GQA,
    "qwen3": _GQA | {"head_dim": 16},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "modernbert": _SHAPE
    | {"num_hidden_layers": 4, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 0},
}


def write_tokenizer(folder, mask=False):
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": SPECIAL[: 3 + mask], "initial_alphabet": alphabet}
    inner.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=VOCAB - 4, **options))
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT}))


def _auto(kind):
    import transformers

    masked = kind == "modernbert"
    return transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM


def write_model(folder, kind):
    """In several shards. Every weight is random, the norms and biases too."""
    import torch
    import transformers

    ids = {"vocab_size": VOCAB, "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    model = _auto(kind).from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind], **ids))
    for name, weight in model.named_parameters():
        weight.data.normal_(float(("norm" in name or "ln_" in name) and "weight" in name), 0.2)
    model.save_pretrained(folder, max_shard_size="40KB")
    write_tokenizer(folder, mask=kind == "modernbert")
    return folder


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def their_model(folder, kind):
    import torch

    return _auto(kind).from_pretrained(folder, dtype=torch.float32).eval()


def their_logits(model, rows):
    """Of the real slots of rows in which -1 is padding."""
    import torch

    ids = torch.tensor(rows)
    with torch.no_grad():
        return model(ids.clamp(min=0), attention_mask=(ids >= 0).long()).logits[ids >= 0].numpy()


def their_hidden_states(model, rows):
    import torch

    ids = torch.tensor(rows)
    with torch.no_grad():
        outputs = model.base_model(ids.clamp(min=0), attention_mask=(ids >= 0).long())
    return outputs.last_hidden_state[ids >= 0].numpy()


def our_logits(denoiser, rows):
    batch = Batch.of(np.array(rows))

    @jax.jit
    def logits(denoiser, query):
        causal = denoiser.config.causal
        return denoiser.encode(query, None)[0] if causal else denoiser(query, query.tokens.shape[1])

    return np.asarray(logits(denoiser, batch.query(jnp.array(batch.tokens))))[batch.present]


def ragged_rows(lengths, vocab=VOCAB):
    rng, width = np.random.default_rng(0), max(lengths)
    return [[*rng.integers(0, vocab, n).tolist(), *[-1] * (width - n)] for n in lengths]
