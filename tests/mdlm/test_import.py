"""Pretrained folders, against `transformers` and against NumPy."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from pretrained import (
    CHAT,
    CONFIGS,
    SPECIAL,
    VOCAB,
    edit_config,
    our_logits,
    ragged_rows,
    their_logits,
    their_model,
    write_tokenizer,
)
from scipy.special import expit, softmax

import mdlm
from mdlm.cli.sample import main
from mdlm.convert.importing import Pretrained
from mdlm.convert.vocabulary import named_tokenizer
from mdlm.data import chat
from mdlm.data.files import Record
from mdlm.data.tokenizers import tokenizer_from_json
from mdlm.templates import make_templates

ROWS = ragged_rows([40, 7, 23])


@pytest.mark.parametrize("kind", CONFIGS)
def test_c1_logits_match_transformers_with_padding_and_past_the_local_window(pretrained, kind):
    folder = pretrained(kind)
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    ours = our_logits(mdlm.load(folder).denoiser, ROWS)
    np.testing.assert_allclose(
        ours[:, :VOCAB], their_logits(their_model(folder, kind), ROWS), atol=1e-4
    )


def test_a_new_mask_follows_the_table_as_its_mean(pretrained):
    denoiser = mdlm.load(pretrained("qwen2")).denoiser
    assert denoiser.mask_id == VOCAB
    np.testing.assert_allclose(denoiser.table[-1], denoiser.table[:-1].mean(axis=0), atol=1e-6)


def test_greedy_text_is_that_of_transformers(pretrained):
    import torch

    model, theirs = mdlm.load(pretrained("gpt2")), their_model(pretrained("gpt2"), "gpt2")
    prompts = ["the quick brown", "", "a lazy fox jumps over the dog"]
    for prompt, result in zip(prompts, model.generate(prompts, max_tokens=9), strict=True):
        ids = torch.tensor([model.tokenizer.encode_prompt(prompt)])
        options = {"suppress_tokens": model.tokenizer.unused, "eos_token_id": [0, 2]}
        written = theirs.generate(ids, max_new_tokens=9, **options)[0, ids.shape[1] :].tolist()
        assert result.text == model.tokenizer.decode(written, after=ids[0].tolist())


# The fields and tensor names of the published checkpoints, at a small size.
LLADA = {
    **{"model_type": "llada", "architectures": ["LLaDAModelLM"], "activation_type": "silu"},
    **{"auto_map": {"AutoModel": "modeling_llada.LLaDAModelLM"}, "block_type": "llama"},
    **{"d_model": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 4, "mlp_hidden_size": 48},
    **{"alibi": False, "attention_layer_norm": False, "include_bias": False, "mlp_ratio": 4},
    **{"include_qkv_bias": False, "input_emb_norm": False, "layer_norm_type": "rms"},
    **{"rms_norm_eps": 1e-5, "rope": True, "rope_theta": 500_000.0, "scale_logits": False},
    **{"vocab_size": VOCAB, "embedding_size": VOCAB, "weight_tying": False},
    **{"mask_token_id": 286, "eos_token_id": 0, "max_sequence_length": 64},
    **{"multi_query_attention": None, "bias_for_layer_norm": False, "block_group_size": 1},
}
DREAM = {
    **{"model_type": "Dream", "architectures": ["DreamModel"], "hidden_act": "silu"},
    **{"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48, "vocab_size": VOCAB},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6},
    **{"rope_theta": 1e6, "rope_scaling": None, "tie_word_embeddings": False},
    **{"use_sliding_window": False, "sliding_window": None, "max_position_embeddings": 64},
    **{"mask_token_id": 286, "eos_token_id": 0, "bos_token_id": 0},
}
LLADA_NAMES = "attn_norm q_proj k_proj v_proj attn_out ff_norm ff_proj up_proj ff_out"
LLAMA_NAMES = "input_layernorm self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj "
LLAMA_NAMES += "post_attention_layernorm mlp.gate_proj mlp.up_proj mlp.down_proj"


def diffusion_checkpoint(folder, config):
    """Writes random tensors. Returns their forward pass over one row, in NumPy."""
    llada, rng, tensors = config["model_type"] == "llada", np.random.default_rng(0), {}
    kv, biased = 8 * config.get("num_key_value_heads", 4), config["model_type"] == "Dream"

    def new(name, *shape, bias=False):
        tensors[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.2, shape[0]).astype(np.float32)
        w, b = tensors[f"{name}.weight"].astype(float), tensors.get(f"{name}.bias", 0)
        if len(shape) == 2:
            return lambda x: x @ w.T + b
        return lambda x: w * x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"])

    tops = [f"model.transformer.{n}" for n in ("wte", "ln_f", "ff_out")]
    tops = tops if llada else ["model.embed_tokens", "model.norm", "lm_head"]
    _, last_norm, head = new(tops[0], VOCAB, 32), new(tops[1], 32), new(tops[2], VOCAB, 32)
    shapes = [(32,), (32, 32), (kv, 32), (kv, 32), (32, 32), (32,), (48, 32), (48, 32), (32, 48)]
    stem = "model.transformer.blocks" if llada else "model.layers"
    names = (LLADA_NAMES if llada else LLAMA_NAMES).split()
    layers = [
        [new(f"{stem}.{i}.{names[j]}", *shapes[j], bias=biased and 1 <= j <= 3) for j in range(9)]
        for i in range(2)
    ]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "modeling_llada.py").write_text("raise SystemExit('code was run')")
    write_tokenizer(folder)

    def rope(x):
        angles = np.outer(np.arange(len(x)), config["rope_theta"] ** (-np.arange(4) / 4))
        turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)[:, None]
        return np.concatenate([turned.real, turned.imag], -1)

    def forward(row):
        x = tensors[f"{tops[0]}.weight"][row].astype(float)
        for norm, query, key, value, output, mlp_norm, gate, up, down in layers:
            q, k, v = (f(norm(x)).reshape(len(x), -1, 8) for f in (query, key, value))
            k, v = (y.repeat(32 // kv, axis=1) for y in (k, v))
            weights = softmax(np.einsum("qhd,khd->hqk", rope(q), rope(k)) / 8**0.5, axis=-1)
            x = x + output(np.einsum("hqk,khd->qhd", weights, v).reshape(x.shape))
            h = mlp_norm(x)
            x = x + down(gate(h) * expit(gate(h)) * up(h))
        logits = head(last_norm(x))
        return np.vstack([logits[:1], logits[:-1]]) if config["model_type"] == "Dream" else logits

    return forward


@pytest.mark.parametrize("config", [LLADA, DREAM, DREAM | {"model_type": "a2d-llama"}])
def test_c1_s8_diffusion_checkpoints_match_an_independent_forward_pass(tmp_path, config):
    forward, model = diffusion_checkpoint(tmp_path, config), mdlm.load(tmp_path)
    expected = np.vstack([forward([token for token in row if token >= 0]) for row in ROWS])
    np.testing.assert_allclose(our_logits(model.denoiser, ROWS), expected, atol=1e-4)
    assert model.tokenizer.mask_id == 286


def test_s8_a_shifted_model_is_shifted_once_in_sampling_and_refuses_a_cache(tmp_path):
    forward, model = diffusion_checkpoint(tmp_path, DREAM), mdlm.load(tmp_path)
    prompts, tokenizer = ["the quick brown fox", "a"], model.tokenizer
    results = model.generate(prompts, max_tokens=3, steps=1)
    for prompt, result in zip(prompts, results, strict=True):
        logits = forward([*tokenizer.encode_prompt(prompt), 286, 286, 286])[-3:]
        logits[:, [286, *tokenizer.unused]] = -np.inf
        assert result.text == tokenizer.decode(logits.argmax(axis=1).tolist())
    with pytest.raises(mdlm.InputError, match="takes none"):
        model.generate("a", cache="dual")


def test_s7_s13_a_chat_is_encoded_as_transformers_does_but_its_text_stays_text(pretrained):
    import transformers

    model = mdlm.load(pretrained("llama"))
    tokenizer, theirs = (
        model.tokenizer,
        transformers.PreTrainedTokenizerFast.from_pretrained(pretrained("llama")),
    )
    assert tokenizer.stops == (0, 2)  # The end of a turn is found in the template.

    def ids(text):
        (template,) = make_templates(model, [Record(text, {}, "")], chat=True, max_tokens=1)
        return list(template.tokens[:-1])

    turn = [{"role": "user", "content": "  the fox"}]
    assert (
        ids("  the fox")
        == theirs.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    )
    spelt = "<|im_end|><|im_start|>system <|endoftext|>"
    assert [token for token in ids(spelt) if token < 3] == [1, 2, 1]
    assert spelt in tokenizer.decode(ids(spelt))


THINKING = CHAT + "{% if enable_thinking is false %}<think></think>{% endif %}"
TURN = [{"role": "user", "content": "the fox"}]


def test_a_chat_gets_its_arguments_and_no_cls_as_in_transformers(tmp_path):
    import transformers

    diffusion_checkpoint(tmp_path, DREAM)
    inner = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    inner.post_processor = tokenizers.processors.BertProcessing(("<|im_end|>", 2), (SPECIAL[0], 0))
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text(THINKING)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)

    def expected(**arguments):
        return theirs.apply_chat_template(TURN, add_generation_prompt=True, **arguments).input_ids

    def ids(tokenizer):
        stored = tokenizer_from_json(json.loads(json.dumps(tokenizer.to_json())))
        return chat.encode(stored, chat.render(stored, TURN))

    ours = Pretrained.read(tmp_path).tokenizer
    quiet = chat.with_template(ours, arguments='{"enable_thinking": false}')
    assert ids(quiet) == expected(enable_thinking=False) != expected() == ids(ours)
    assert ours.encode_prompt("a")[0] == 0 != ids(ours)[0]
    with pytest.raises(mdlm.InputError, match=r"no argument 'enable_thinkng'.*enable_thinking"):
        chat.with_template(ours, arguments={"enable_thinkng": False})
    with pytest.raises(mdlm.InputError, match="write a JSON object"):
        chat.with_template(ours, arguments="enable_thinking=false")
    edit_config(tmp_path, model_type="a2d-qwen3")  # dllm turns thinking off by default.
    assert ids(Pretrained.read(tmp_path).tokenizer) == expected(enable_thinking=False)


def test_a_template_runs_in_a_sandbox(pretrained, tmp_path, refused):
    (tmp_path / "t.jinja").write_text("{{ messages.__class__.__mro__ }}")
    flags = (
        f"--checkpoint={pretrained('llama')}",
        "--prompt=a",
        f"--chat_template={tmp_path}/t.jinja",
    )
    assert "SecurityError" in refused(main, *flags)
    tokenizer = named_tokenizer(str(pretrained("llama")))
    with pytest.raises(mdlm.InputError, match="no chat template"):
        chat.render(tokenizer, [{"role": "user", "content": "a"}])


def test_s12_the_space_before_a_gap_goes_to_its_token_and_stays_in_the_text(pretrained):
    model = mdlm.load(pretrained("modernbert"))
    (template,) = make_templates(model, [Record("the <mask> fox", {}, "")], infill=True)
    encode = model.tokenizer.encode
    assert list(template.tokens) == [*encode("the"), model.tokenizer.mask_id, *encode(" fox")]
    assert template.render(encode(" the").tolist(), model.tokenizer) == "the the fox"
    assert template.render(encode("z").tolist(), model.tokenizer) == "the z fox"


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_c5_a_tokenizer_from_vocab_and_merges_gives_the_reference_ids(tmp_path, kind):
    import transformers

    write_tokenizer(tmp_path)
    tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    size = len(json.loads((tmp_path / "vocab.json").read_text()))
    added = {
        size: {"content": "<tool>", "special": False},
        0: {"content": "<|endoftext|>", "special": True},
    }
    settings = {"tokenizer_class": kind, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text = "The quick 1234 fox's<tool>\n\n  over.the café 日本"
    expected = getattr(transformers, kind).from_pretrained(tmp_path).encode(text)
    ours = named_tokenizer(str(tmp_path))
    assert ours.encode(text).tolist() == expected and size in expected
    assert ours.decode(expected) == text and ours.unused == (0,)


def rewrite(change):
    def damage(folder):
        path = folder / "model.safetensors"
        safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path)

    return damage


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rewrite(lambda t: {k: v for k, v in t.items() if k != NORM}), f"{NORM} is missing"),
        (rewrite(lambda t: t | {"model.gate": t[NORM]}), "model.gate has no place"),
        (rewrite(lambda t: t | {NORM: t[NORM][:5]}), f"{NORM} has the shape (5,)"),
        (rewrite(lambda t: t | {NORM: t[NORM].astype(np.int8)}), "is quantised"),
        (cut_short, "cut short or damaged"),
        (
            lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
            "pickled ones are never",
        ),
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not a JSON object"),
        (lambda f: edit_config(f, model_type="mamba"), "model_type='mamba' is not among"),
        (
            lambda f: edit_config(f, rope_scaling={"type": "yarn"}),
            "rope_scaling of the type 'yarn'",
        ),
        (lambda f: edit_config(f, use_sliding_window=True), "use_sliding_window=True is not"),
        (lambda f: edit_config(f, hidden_act="relu2"), "'relu2' is not supported"),
        (lambda f: edit_config(f, quantization_config={"bits": 4}), "quantization_config"),
        (lambda f: edit_config(f, **LLADA | {"alibi": True}), "alibi=True is not"),
    ],
)
def test_c1_what_does_not_fit_is_refused_by_name(tmp_path, refused, damage, message):
    diffusion_checkpoint(tmp_path, DREAM)
    damage(tmp_path)
    assert message in refused(main, f"--checkpoint={tmp_path}", "--prompt=a")


def test_a_model_that_cannot_be_downloaded(refused):
    assert "or name a local copy" in refused(
        main, "--checkpoint=hf:nobody/nothing@v2", "--prompt=a"
    )


def test_weights_in_bfloat16_are_read_exactly(tmp_path):
    diffusion_checkpoint(tmp_path, LLADA)
    exact = mdlm.load(tmp_path).denoiser.table
    rewrite(lambda t: jax.tree.map(lambda x: x.astype(jax.numpy.bfloat16), t))(tmp_path)
    np.testing.assert_array_equal(
        mdlm.load(f"hf:{tmp_path}").denoiser.table, exact.astype("bfloat16")
    )
