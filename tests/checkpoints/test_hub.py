"""Downloads from a mock of the Hub, which serves a local folder."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import llada
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from pretrained import edit_config

import mdlm
from mdlm.checkpoints.convert.vocabulary import named_tokenizer
from mdlm.checkpoints.opening import read_metadata
from mdlm.cli.sample import main


@pytest.fixture
def hub(tmp_path, monkeypatch, small_llada):
    """Its `served` folder is at `commit`, and `downloaded` lists the files that it has sent."""
    served = shutil.copytree(small_llada, tmp_path / "served")
    state = SimpleNamespace(served=served, commit="abc", downloaded=[], reachable=lambda _: True)

    def download(name, file, revision):
        target = tmp_path / "snapshots" / state.commit / file
        if not target.exists():
            if not (state.reachable(file) and (served / file).exists()):
                cause = OSError()
                cause.response = SimpleNamespace(status_code=404 if state.reachable(file) else 503)
                raise LocalEntryNotFoundError("not in the cache") from cause
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(served / file, target)
            state.downloaded.append(file)
        return str(target)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    return state


def test_only_the_files_that_are_read_are_downloaded_and_then_the_cache_serves(hub):
    shards = sorted(path.name for path in hub.served.glob("model-*"))
    for unused in ("model-00001-of-00001.safetensors", "modeling_llada.py", "vocab.json"):
        (hub.served / unused).touch()
    assert mdlm.load("hf:a/b").origin["revision"] == "abc"
    first = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    assert hub.downloaded == [*first, "model.safetensors.index.json", *shards]
    hub.reachable = lambda _: False
    assert mdlm.load("hf:a/b").tokenizer.mask_id == llada.MASK


@pytest.mark.parametrize(
    ("fields", "message", "downloaded"),
    [
        ({"model_type": "mamba"}, "'mamba' is not among", 1),
        ({"d_model": 2**21}, "out of memory", 3),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_move(
    hub, fields, message, downloaded
):
    edit_config(hub.served, **fields)
    with pytest.raises(mdlm.InputError, match=message):
        mdlm.load("hf:a/b")
    assert len(hub.downloaded) == downloaded


def test_a_file_that_fails_to_download_is_not_taken_for_absent(hub, refused):
    hub.reachable = lambda file: file != "tokenizer_config.json"
    assert "cannot download hf:a/b" in refused(main, "--checkpoint=hf:a/b")


def test_a_cached_tokenizer_serves_without_the_hub_but_weights_need_it(hub, refused):
    size = named_tokenizer("hf:a/b").size
    read_metadata("hf:a/b")
    hub.reachable = lambda _: False
    assert named_tokenizer("hf:a/b").size == size
    assert read_metadata("hf:a/b").tokenizer.mask_id == llada.MASK
    assert "cannot download hf:a/b" in refused(main, "--checkpoint=hf:a/b")


def test_files_of_two_commits_are_not_mixed(hub, refused):
    hub.reachable = lambda file: vars(hub).update(commit="def") is None
    assert "changed during the download" in refused(main, "--checkpoint=hf:a/b")
