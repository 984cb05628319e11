"""Pretrained folders, against `transformers` and against NumPy."""

import itertools
import json

import authors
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
from scipy.stats import entropy
from toys import Fixed, M, Watched, run

import mdlm
from mdlm.checkpoints.convert.importing import Pretrained
from mdlm.checkpoints.convert.vocabulary import named_tokenizer
from mdlm.cli.sample import main
from mdlm.data import chat
from mdlm.data.files import Record
from mdlm.data.pairs import Pair
from mdlm.data.tokenizers import tokenizer_from_json
from mdlm.inference.generation import make_sampler
from mdlm.inference.likelihood import score_continuations
from mdlm.inference.templates import make_templates
from mdlm.sampling.rules.confidence import Confidence

ROWS = ragged_rows([40, 7, 23])


@pytest.mark.parametrize("kind", CONFIGS)
def test_logits_match_transformers_with_padding_and_past_the_local_window(pretrained, kind):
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


def diffusion_checkpoint(folder, config, sharpness=1):
    """Writes random tensors. Returns their forward pass over one row, in NumPy."""
    llada, rng, tensors = config["model_type"] == "llada", np.random.default_rng(0), {}
    kv, biased = 8 * config.get("num_key_value_heads", 4), config["model_type"] == "Dream"

    def new(name, *shape, bias=False):
        tensors[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        tensors[f"{name}.weight"] *= sharpness if name.endswith("q_proj") else 1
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

    def forward(row, block_size=10**6):
        blocks = np.arange(len(row)) // block_size
        hidden = np.where(blocks[:, None] < blocks, -np.inf, 0)
        x = tensors[f"{tops[0]}.weight"][row].astype(float)
        for norm, query, key, value, output, mlp_norm, gate, up, down in layers:
            q, k, v = (f(norm(x)).reshape(len(x), -1, 8) for f in (query, key, value))
            k, v = (y.repeat(32 // kv, axis=1) for y in (k, v))
            weights = softmax(np.einsum("qhd,khd->hqk", rope(q), rope(k)) / 8**0.5 + hidden, -1)
            x = x + output(np.einsum("hqk,khd->qhd", weights, v).reshape(x.shape))
            h = mlp_norm(x)
            x = x + down(gate(h) * expit(gate(h)) * up(h))
        logits = head(last_norm(x))
        return np.vstack([logits[:1], logits[:-1]]) if config["model_type"] == "Dream" else logits

    return forward


@pytest.mark.parametrize("config", [LLADA, DREAM, DREAM | {"model_type": "a2d-llama"}])
def test_diffusion_checkpoints_match_an_independent_forward_pass(tmp_path, config):
    forward, model = diffusion_checkpoint(tmp_path, config), mdlm.load(tmp_path)
    expected = np.vstack([forward([token for token in row if token >= 0]) for row in ROWS])
    np.testing.assert_allclose(our_logits(model.denoiser, ROWS), expected, atol=1e-4)
    assert model.tokenizer.mask_id == 286
    scope = make_sampler(model, "asrd:pass", {}).settings()["scope"]
    assert scope == ("block" if config in (LLADA, DREAM) else "window")


def as_sampled(folder, config):
    """A model whose text is its ids, its forward pass in NumPy, and the ids of the prompt."""
    forward = diffusion_checkpoint(folder, config, sharpness=4)  # So that the masks differ.
    model = mdlm.load(folder)
    model.tokenizer.decode = lambda ids, after=(): " ".join(map(str, ids))
    banned = np.isin(np.arange(VOCAB), [286, *model.tokenizer.unused])
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROMPT).ids
    return model, lambda row: np.where(banned, -np.inf, forward(row)), ids


def until_stop(ids, stops=(0, 2)):
    return list(itertools.takewhile(lambda token: token not in stops, ids))


def generated(model, **settings):
    return list(map(int, model.generate(PROMPT, **settings)[0].text.split()))


PROMPT = "the quick brown fox"


def test_llada_gives_the_tokens_of_its_authors_sampler_by_default(tmp_path):
    model, forward, ids = as_sampled(tmp_path, LLADA)
    room = 64 - len(ids)
    expected = authors.llada(forward, ids, 286, room, room, room)
    assert generated(model) == until_stop(expected)
    # The authors commit a stop token as soon as it is the surest, whatever masks precede it.
    stop = list(dict.fromkeys(expected))[-1]
    expected = until_stop(expected, (0, 2, stop))
    assert (
        generated(model, stop=[stop]) == expected != generated(model, stop=[stop], stop_last=True)
    )
    expected = authors.llada(forward, ids, 286, 48, 15, 16)
    assert generated(model, max_tokens=48, steps=15, block_size=16) == until_stop(expected)


def test_dream_gives_the_tokens_of_its_authors_sampler_by_default(tmp_path):
    model, forward, ids = as_sampled(tmp_path, DREAM | {"bos_token_id": 1})
    ids = [1, *ids]  # Its evaluation adds BOS.
    room = 64 - len(ids)
    expected = until_stop(authors.dream(forward, ids, 286, room, room))
    assert generated(model) == expected != generated(model, order="confidence")
    assert generated(model, steps=12) == until_stop(authors.dream(forward, ids, 286, room, 12))
    truncated = until_stop(authors.dream(forward, ids, 286, room, room, top_p=0.5))
    assert generated(model, top_p=0.5) == truncated != expected


def test_dream_ranks_positions_after_temperature_and_top_p():
    # The first has the lower entropy, but the second's is lower at temperature 0.2.
    probs = np.array([[0.5, 0.48, 0.02], [0.5, 0.25, 0.25]])
    theirs = [entropy(authors.nucleus(np.log(p), 0.2, 0.95)) for p in probs]
    assert entropy(probs[0]) < entropy(probs[1]) and theirs[0] > theirs[1]
    for tempered, order in [(True, [[1], [0]]), (False, [[0], [1]])]:
        toy = Watched(Fixed.of(probs))
        settings = Confidence.presets["dream"] | {"rank_tempered": tempered, "quota": "even"}
        run(toy, [[M, M]], Confidence(), **settings)
        assert toy.order() == order


A2D = DREAM | {"model_type": "a2d-llama"}
LLAMA = {k: v for k, v in DREAM.items() if k != "mask_token_id"} | {"model_type": "llama"}


@pytest.mark.parametrize(
    ("name", "config", "kind", "note"),
    [
        ("bd3lm/final", A2D, ("masked", 32, False), "a block model with blocks of 32"),
        ("final", A2D, ("masked", 0, False), "as a full-sequence model"),
        ("bd3lm", A2D | {"block_size": 0, "right_shift_logits": True}, ("masked", 0, True), ""),
        ("DiffuLLaMA", LLAMA | {"mask_token_id": 40}, ("masked", 0, True), "because of its name"),
        ("DiffuLLaMA/base", LLAMA, ("ar", 1, False), ""),
        ("renamed", LLAMA | {"mask_token_id": 40}, ("ar", 1, False), "has a mask token"),
        ("renamed", LLAMA | {"is_causal": False}, ("masked", 0, False), ""),
    ],
)
def test_the_kind_of_model_is_never_guessed_silently(tmp_path, capsys, name, config, kind, note):
    (folder := tmp_path / name).mkdir(parents=True)
    diffusion_checkpoint(folder, config)
    read = Pretrained.read(folder).config
    assert (read.objective.name, read.model.block_size, read.model.shift) == kind
    said = capsys.readouterr().err
    assert note in said and said.count("\n") == bool(note)


def test_a_dllm_block_model_scores_one_token_answers_in_one_block_causal_row(tmp_path):
    forward = diffusion_checkpoint(tmp_path, A2D | {"block_size": 4})
    prompt, answers = [5, 6, 7, 8, 9, 10], [20, 30, 40]
    logits = forward([*prompt, 286, 0, 0], block_size=4)[6]
    logits[286] = -np.inf
    answers.append(int(logits.argmax()))
    pairs = [Pair([*prompt, token], 6) for token in answers]
    scores = score_continuations(mdlm.load(tmp_path), pairs, greedy=True, suffix=[0, 0])
    nats, greedy, passes, _ = zip(*scores, strict=True)
    np.testing.assert_allclose(nats, -np.log(softmax(logits)[answers]), atol=1e-4)
    assert greedy == (False, False, False, True) and passes == (2, 0, 0, 0)


def test_a_shifted_model_is_shifted_once_in_sampling_and_refuses_a_cache(tmp_path):
    forward, model = diffusion_checkpoint(tmp_path, DREAM), mdlm.load(tmp_path)
    prompts, tokenizer = ["the quick brown fox", "a"], model.tokenizer
    results = model.generate(prompts, max_tokens=3, steps=1)
    for prompt, result in zip(prompts, results, strict=True):
        logits = forward([*tokenizer.encode_prompt(prompt), 286, 286, 286])[-3:]
        logits[:, [286, *tokenizer.unused]] = -np.inf
        assert result.text == tokenizer.decode(logits.argmax(axis=1).tolist())
    with pytest.raises(mdlm.InputError, match="takes none"):
        model.generate("a", cache="dual")


def test_a_chat_is_encoded_as_transformers_does_but_its_text_stays_text(pretrained):
    import transformers

    model = mdlm.load(pretrained("llama"))
    tokenizer, theirs = (
        model.tokenizer,
        transformers.PreTrainedTokenizerFast.from_pretrained(pretrained("llama")),
    )
    assert tokenizer.stops == (0, 2)  # The end of a turn is found in the template.

    def ids(text):
        (template,) = make_templates(
            model.description, [Record(text, {}, "")], chat=True, max_tokens=1
        )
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


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_and_truncation_in_the_tokenizers_file_reach_no_prompt(tmp_path, side):
    import transformers

    diffusion_checkpoint(tmp_path, LLADA)
    inner = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    inner.post_processor = tokenizers.processors.BertProcessing((SPECIAL[2], 2), (SPECIAL[1], 1))
    inner.enable_padding(direction=side, length=64)
    inner.enable_truncation(2)
    inner.save(str(tmp_path / "tokenizer.json"))
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).encode("Hello there")
    ours = Pretrained.read(tmp_path).tokenizer
    assert [*ours.encode_prompt("Hello there"), *ours.roles.suffix] == theirs
    assert (ours.roles.prefix, ours.roles.suffix) == ((1,), (2,))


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


def test_the_space_before_a_gap_goes_to_its_token_and_stays_in_the_text(pretrained):
    model = mdlm.load(pretrained("modernbert"))
    (template,) = make_templates(model.description, [Record("the <mask> fox", {}, "")], infill=True)
    encode = model.tokenizer.encode
    assert list(template.tokens) == [*encode("the"), model.tokenizer.mask_id, *encode(" fox")]
    assert template.render(encode(" the"), model.tokenizer) == "the the fox"
    assert template.render(encode("z"), model.tokenizer) == "the z fox"


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_tokenizer_from_vocab_and_merges_gives_the_reference_ids(tmp_path, kind):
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
    assert ours.encode(text) == expected and size in expected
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
        (lambda f: edit_config(f, right_shift_logits="no"), "set it to true or false"),
        (lambda f: edit_config(f, **LLADA | {"alibi": True}), "alibi=True is not"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(tmp_path, refused, damage, message):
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
