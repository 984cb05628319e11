"""PEFT LoRA adapters against `peft`, and tied heads against `transformers`."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from commands import TINY_FIELDS
from pretrained import VOCAB, edit_config, our_logits, ragged_rows, their_logits, their_model

import mdlm
from mdlm.checkpoints.opening import read_metadata
from mdlm.cli.sample import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ROWS = ragged_rows([12, 5])
PATTERNS = {"rank_pattern": {"v_proj": 3, r"1\.mlp\..*": 1}, "alpha_pattern": {"0.mlp.up_proj": 1}}


def base_model(base, kind, rows):
    model = their_model(base, kind)
    model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def write_adapter(folder, base, kind, rows=None, **settings):
    """Saves an adapter whose weights are all random, and returns the model that `peft` reads."""
    import peft
    import torch

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(base_model(base, kind, rows), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(base_model(base, kind, rows), folder).eval()


def assert_same_logits(ours, theirs):
    expected = their_logits(theirs, ROWS)
    found = our_logits(ours.denoiser, ROWS)[:, : expected.shape[1]]
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, pretrained):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, write_adapter(folder, pretrained("llama"), "llama", modules_to_save=["lm_head"])


@pytest.mark.parametrize(
    ("kind", "settings", "tied"),
    [
        ("llama", PATTERNS | {"use_rslora": True, "bias": "all"}, True),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}, False),
        ("llama", {"target_modules": ["embed_tokens"], "rows": 300}, False),
        ("llama", {"modules_to_save": ["embed_tokens", "norm"]}, False),
        ("llama", {"modules_to_save": ["embed_tokens"], "rows": 300}, False),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ("qwen2", {"modules_to_save": ["embed_tokens", "lm_head"], "rows": 300}, False),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe", "lm_head"]}, False),
        ("modernbert", {"target_modules": ["Wqkv", "Wi", "Wo", "dense"], "rows": 300}, True),
    ],
)
def test_logits_match_peft(pretrained, tmp_path, kind, settings, tied):
    theirs = write_adapter(tmp_path, pretrained(kind), kind, **settings)
    ours = mdlm.load(tmp_path)
    assert_same_logits(ours, theirs)
    assert ours.config.model.tied == tied


def test_the_adapters_own_tokenizer_and_template_are_used(pretrained, tmp_path):
    write_adapter(tmp_path, pretrained("llama"), "llama", rows=300)
    (tmp_path / "chat_template.jinja").write_text(template := "{{ messages[0].content }}!")
    assert read_metadata(tmp_path).tokenizer.chat_template == template
    inner = tokenizers.Tokenizer.from_file(str(pretrained("llama") / "tokenizer.json"))
    inner.add_tokens([f"<new{i}>" for i in range(16)])
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<new0>"}))
    ours = read_metadata(tmp_path).tokenizer
    assert (ours.encode("<new15>"), ours.eos_id, ours.mask_id) == ([299], 284, 300)


def test_an_adapter_of_an_export_keeps_its_tokenizer(pretrained, tmp_path):
    (base := mdlm.load(pretrained("llama"))).save(tmp_path / "base")
    theirs = write_adapter(tmp_path / "adapter", tmp_path / "base", "llama")
    assert_same_logits(ours := mdlm.load(tmp_path / "adapter"), theirs)
    assert ours.tokenizer.to_json() == base.tokenizer.to_json()


def test_a_run_starts_from_an_adapter_that_unties_its_base_and_resumes(adapter, book, tmp_path):
    fields = {k: v for k, v in TINY_FIELDS.items() if not k.startswith("model.")}
    fields |= {"init": adapter[0], "data.path": book, "optimizer.learning_rate": 0.0}
    for steps in (1, 2):
        model = mdlm.train("text:ar", tmp_path, fields | {"train.steps": steps})
    assert_same_logits(model, adapter[1])


def edit_adapter(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_dora": True}, "use_dora=True is not supported"),
        ({"a_future_variant": {"on": 1}}, "a_future_variant="),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"r": 4}, "lora_A.weight has the shape (2, "),
        ({"lora_alpha": "high"}, "has a bad rank or alpha"),
        ({"base_model_name_or_path": "/gone/model"}, "set base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "set base_model_name_or_path"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(adapter, tmp_path, refused, fields, message):
    edit_adapter(shutil.copytree(adapter[0], tmp_path, dirs_exist_ok=True), **fields)
    assert message in refused(main, f"--checkpoint={tmp_path}")


def test_another_base_and_pickled_weights_are_refused(adapter, pretrained, tmp_path, refused):
    shutil.copytree(adapter[0], tmp_path, dirs_exist_ok=True)
    edit_adapter(tmp_path, base_model_name_or_path=str(pretrained("gpt2")))
    assert "has no place in" in refused(main, f"--checkpoint={tmp_path}")
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    assert "pickled ones are never read" in refused(main, f"--checkpoint={tmp_path}")


def test_an_adapter_and_its_base_come_from_the_hub(adapter, pretrained, tmp_path, monkeypatch):
    served = shutil.copytree(adapter[0], tmp_path / "served")
    edit_adapter(served, base_model_name_or_path="a/base", revision="v2")
    repositories = {("a/lora", None): served, ("a/base", "v2"): pretrained("llama")}

    def download(name, file, revision):
        from huggingface_hub.errors import EntryNotFoundError

        if not (source := repositories[name, revision] / file).exists():
            raise EntryNotFoundError(file)
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        return shutil.copy(source, tmp_path / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_same_logits(mdlm.load("hf:a/lora"), adapter[1])


@pytest.mark.parametrize("kind", ["llama", "gpt2", "modernbert"])
@pytest.mark.parametrize("stored", ["same head", "other head", "only the head"])
def test_a_tied_config_reads_its_head_as_transformers_does(pretrained, tmp_path, kind, stored):
    shutil.copytree(pretrained(kind), tmp_path, dirs_exist_ok=True)
    tensors = {}
    for path in [*tmp_path.glob("model-*")]:
        tensors |= safetensors.numpy.load_file(path)
        path.unlink()
    (tmp_path / "model.safetensors.index.json").unlink()
    (name,) = (name for name, x in tensors.items() if x.shape == (VOCAB, 32))
    table = tensors.pop(name) if stored == "only the head" else tensors[name]
    head = table[::-1] if stored == "other head" else table
    tensors["decoder.weight" if kind == "modernbert" else "lm_head.weight"] = head.copy()
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_same_logits(ours := mdlm.load(tmp_path), their_model(tmp_path, kind))
    assert ours.config.model.tied == (stored != "other head")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "modernbert"])
def test_an_export_of_the_adapters_alone_loads_here_and_in_peft(pretrained, book, tmp_path, kind):
    import peft

    shutil.copytree(pretrained(kind), base := tmp_path / "base")
    fields = {"init": base, "data.path": book, "data.length": 16, "train.steps": 2}
    fields |= {"model.lora_rank": 2, "optimizer.learning_rate": 0.3, "train.validate_every": 0}
    model = mdlm.train("text" if kind == "modernbert" else "text:ar", tmp_path / "run", fields)
    model.save(folder := tmp_path / "adapter", adapter=True)
    loaded, expected = mdlm.load(folder), our_logits(model.denoiser, ROWS)
    assert loaded.config.data.length == 16 and not (folder / "model.safetensors").exists()
    # Training rounds the base model to bfloat16, and the export names the original.
    change = np.abs(expected - our_logits(mdlm.load(base).denoiser, ROWS)).mean()
    assert np.abs(our_logits(loaded.denoiser, ROWS) - expected).mean() < 0.05 * change
    assert_same_logits(
        loaded, peft.PeftModel.from_pretrained(their_model(base, kind), folder).eval()
    )

    other = their_model(base, kind)
    for weight in other.parameters():
        weight.data *= 1.1
    other.save_pretrained(base, max_shard_size="40KB")
    with pytest.raises(mdlm.InputError, match="has other weights than"):
        mdlm.load(folder)
    with pytest.raises(mdlm.InputError, match="neither LoRA adapters nor a drafter"):
        mdlm.load(base).save(tmp_path / "nothing", adapter=True)
