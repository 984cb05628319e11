"""Training a drafter on its target's answers, exporting it, and importing a published one."""

import json
import shutil

import drafters
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from commands import json_lines, overrides, snapshot
from pretrained import VOCAB, edit_config, their_model

import mdlm
from mdlm.cli import export, sample, train
from mdlm.sampling import Query
from mdlm.sampling.ngrams import Match

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog"]
PROMPTS = [f"{a} {b}" for a in WORDS for b in WORDS]
FIELDS = {"data.length": 48, "data.own_answers": 16, "data.answer_length": 16}
FIELDS |= {"data.held_out": 0.125, "drafter.slots": 3, "drafter.vocab_size": 64}
FIELDS |= {"optimizer.learning_rate": 0.02, "train.steps": 150, "train.validate_every": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory, pretrained):
    folder = tmp_path_factory.mktemp("drafter")
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    fields = FIELDS | {"init": pretrained("llama"), "data.path": folder / "prompts.txt"}
    fields |= {"train.validate_every": 150}
    train.main(["--config=text:drafter", f"--workdir={folder / 'run'}", *overrides(fields)])
    return folder / "run"


@pytest.fixture(scope="module")
def exported(run):
    export.main([f"--checkpoint={run}", f"--output={run.parent / 'drafter'}", "--adapter"])
    return run.parent / "drafter"


def answers(model, **options):
    return model.generate(PROMPTS[:8], chat=True, max_tokens=16, **options)


def test_it_trains_on_the_targets_answers_and_then_saves_passes(run, exported, pretrained):
    plain = answers(mdlm.load(pretrained("llama")))
    (stored,) = map(json_lines, run.glob("answers-*.jsonl"))
    stored = {line["prompt"]: tuple(line["token_ids"]) for line in stored}
    assert len(stored) == 64 and all(stored[x.prompt] == x.token_ids for x in plain)
    drafted = answers(model := mdlm.load(run))
    assert [x.token_ids for x in drafted] == [x.token_ids for x in plain]
    assert sum(x.passes for x in drafted) < 0.7 * sum(x.passes for x in plain)
    assert json_lines(run / "metrics.jsonl")[-1]["validation_tokens_per_pass"] > 1
    assert model.denoiser.window == 128  # The target's, and not the training length.
    tensors = safetensors.numpy.load_file(exported / "model.safetensors")
    assert all(name.startswith("drafter.") and "head" not in name for name in tensors)
    assert answers(mdlm.load(exported)) == drafted
    assert answers(mdlm.load(pretrained("llama"), drafter=exported)) == drafted


def test_it_resumes_without_answering_again(run, tmp_path):
    shutil.copytree(run, copy := tmp_path / "run")
    (path,) = copy.glob("answers-*.jsonl")
    before, flags = path.stat().st_mtime_ns, {"train.steps": 151, "train.validate_every": 0}
    train.main([f"--workdir={copy}", *overrides(flags)])
    assert path.stat().st_mtime_ns == before and (copy / "checkpoints" / "151").exists()


def test_a_wrong_or_missing_target_is_refused(exported, pretrained, refused, tmp_path):
    def line(checkpoint, *flags):
        return refused(sample.main, f"--checkpoint={checkpoint}", "--prompt=the", *flags)

    flag = f"--drafter={exported}"
    assert "trained for other weights; use it with" in line(pretrained("qwen2"), flag)
    assert "does not predict the next token" in line(pretrained("modernbert"), flag)
    assert "not a drafter's" in line(pretrained("llama"), f"--drafter={pretrained('qwen2')}")
    shutil.copytree(exported, moved := tmp_path / "moved")
    own = json.loads((moved / "mdlm.json").read_text())
    own["base"]["name"] = "hf:nobody/nothing"
    (moved / "mdlm.json").write_text(json.dumps(own))
    assert "cannot download" in (error := line(moved)) and f"TARGET --drafter={moved}" in error


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        ("modernbert", {}, "does not predict the next token"),
        ("llama", {"drafter.features": (2,)}, "layers of the target"),
        ("llama", {"model.lora_rank": 4}, "the target is frozen"),
        ("llama", {"data.length": 8, "data.skip_long": False}, "line 1: the prompt takes"),
    ],
)
def test_bad_training_settings_are_refused(run, pretrained, refused, tmp_path, kind, fields, cause):
    fields = fields | {"init": pretrained(kind), "data.path": run.parent / "prompts.txt"}
    flags = "--config=text:drafter", f"--workdir={tmp_path}", *overrides(fields)
    assert cause in refused(train.main, *flags) and not snapshot(tmp_path)


def write_published(folder, dspark):
    """Writes a random drafter as its authors do. Returns its weights by our names."""
    rng, tensors, w = np.random.default_rng(0), {}, {}

    def add(ours, theirs, *shape):
        x = rng.normal("norm" in theirs, 0.2, shape).astype(np.float32)
        tensors[f"{theirs}.weight"] = x
        w.setdefault(ours, []).append(x if "markov_w1" in theirs else x.T)

    for n in range(2):
        sizes = {"query": (32, 32), "key": (16, 32), "value": (16, 32), "output": (32, 32)}
        for name, shape in sizes.items():
            add(f"layers.{name}.kernel", f"layers.{n}.self_attn.{name[0]}_proj", *shape)
        for name, shape in {"gate": (24, 32), "up": (24, 32), "down": (32, 24)}.items():
            add(f"layers.{name}.kernel", f"layers.{n}.mlp.{name}_proj", *shape)
        for name in ("query", "key"):
            add(f"layers.{name}_norm.scale", f"layers.{n}.self_attn.{name[0]}_norm", 8)
        add("layers.attention_norm.scale", f"layers.{n}.input_layernorm", 32)
        add("layers.mlp_norm.scale", f"layers.{n}.post_attention_layernorm", 32)
    add("fuse.kernel", "fc", 32, 32)
    add("feature_norm.scale", "hidden_norm", 32)
    add("norm.scale", "norm", 32)
    config = {"model_type": "qwen3", "hidden_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 24}
    config |= {"rope_theta": 300.0, "vocab_size": VOCAB, "block_size": 4, "num_target_layers": 2}
    own = {"target_layer_ids": [0], "mask_token_id": 287}
    if dspark:
        add("markov_in", "markov_head.markov_w1", VOCAB, 5)
        add("markov_out", "markov_head.markov_w2", VOCAB, 5)
        add("unused", "confidence_head.proj", 1, 37)
    config |= own | {"markov_rank": 5} if dspark else {"dflash_config": own}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return {name: np.stack(x) if name.startswith("layers") else x[0] for name, x in w.items()}


@pytest.mark.parametrize("dspark", [False, True])
def test_a_published_drafter_is_imported(pretrained, tmp_path, dspark):
    import torch

    w, ids = write_published(tmp_path, dspark), [5, 80, 200, 9, 33, 140]
    theirs = their_model(pretrained("qwen3"), "qwen3").requires_grad_(False)
    features = theirs(torch.tensor([ids[:-1]]), output_hidden_states=True).hidden_states[1][0]
    block = theirs.model.embed_tokens.weight[[ids[-1], 287, 287, 287]].numpy()
    states = drafters.block_states(w, features.numpy(), (None, block), 300.0)[not dspark :]
    expected = states @ theirs.lm_head.weight.numpy().T
    expected += w["markov_in"][7] @ w["markov_out"] if dspark else 0

    @jax.jit
    def logits(denoiser):
        query, drafts = Query.of(jnp.array([ids]), jnp.ones((1, 6), bool)), denoiser.drafts
        lead = Query(*(x[:, -1:] for x in query[:3]), cache=denoiser.encode(query, None)[1])
        hidden, previous = drafts.hidden_states(lead), jnp.array([[7]])
        return drafts.predict(hidden, drafts.unembed(hidden), previous, Match(previous, previous))[
            1
        ]

    found = logits(mdlm.load(pretrained("qwen3"), drafter=tmp_path).denoiser)
    np.testing.assert_allclose(found[0, 0, :, :VOCAB], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"num_target_layers": 36}, "it is for 36 layers of width 32, and that model has 2"),
        ({"vocab_size": 151936}, "another vocabulary"),
        ({"markov_head_type": "rnn"}, "markov_head_type='rnn' is not supported"),
        ({"markov_rank": 0}, "markov_head.markov_w1.weight has no place"),
        ({"intermediate_size": 48}, "does not have the shape"),
        ({"target_layer_ids": [2]}, "target_layer_ids"),
    ],
)
def test_a_published_drafter_that_does_not_fit_is_refused(
    pretrained, refused, tmp_path, edit, cause
):
    write_published(tmp_path, dspark=True)
    assert "names no target" in refused(sample.main, f"--checkpoint={tmp_path}")
    edit_config(tmp_path, **edit)
    flags = f"--checkpoint={pretrained('qwen3')}", f"--drafter={tmp_path}"
    assert cause in refused(sample.main, *flags)
