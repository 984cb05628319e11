"""Published weights against `transformers`. They are downloaded only if MDLM_DOWNLOAD is set."""

import functools
import os

import numpy as np
import pytest
from harness import evaluate, responses
from pretrained import their_hidden_states, their_logits, their_model

import mdlm
from mdlm.checkpoints.convert.importing import Pretrained

BERT, SMOL = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "The lighthouse keeper climbed the 212 steps each evening, trimmed the wick, and wrote the "
    "weather in a green book. In March a storm took the boat; in May a letter came from Lisbon. "
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("MDLM_DOWNLOAD"), reason="MDLM_DOWNLOAD is not set"),
]


@pytest.fixture
def folder(monkeypatch):
    @functools.cache
    def download(name):
        with monkeypatch.context() as patch:
            patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
            return Pretrained.read(f"hf:{name}").repository.fetch_weights()

    return download


@pytest.mark.parametrize(("name", "kind"), [(BERT, "modernbert"), (SMOL, "llama")])
def test_logits_on_a_padded_batch_past_the_local_window(folder, name, kind):
    model = mdlm.load(folder(name))
    long, short = (model.tokenizer.encode_prompt(text) for text in (STORY * 4, STORY[:60]))
    long, short = ([*ids, *model.tokenizer.roles.suffix] for ids in (long, short))
    rows = [long, short + [-1] * (len(long) - len(short))]
    reference = their_model(folder(name), kind)
    their_logits(reference, rows)  # A process's first pass has been seen far from float64's.
    hidden = their_hidden_states(reference, rows)
    theirs, precise = their_logits(reference, rows), their_logits(reference.double(), rows)
    out = model.forward([long, short])
    gaps = np.abs(out.logits[out.present] - theirs).max(axis=1)
    hidden = np.abs(out.hidden[out.present] - hidden).max(axis=1)
    # At one of ModernBERT's positions, float32 takes `transformers` further than 1e-3 from itself.
    steady = np.abs(theirs - precise).max(axis=1) < 1e-3
    print(f"{name}: {gaps[steady].max():.1e} at {steady.sum()} positions, and {gaps[~steady]}")
    print(f"hidden states: {hidden.max():.1e}")
    assert hidden.max() < 1e-3
    assert len(long) > 128 and steady.mean() > 0.98
    assert gaps[steady].max() < 1e-3 and gaps.max() < 1e-2


def test_modernbert_fills_a_gap_under_three_samplers(folder):
    model = mdlm.load(folder(BERT))
    for sampler in (None, "less", "asrd"):
        (result,) = model.generate("Paris is the <mask> of France.", sampler, infill=True)
        assert result.text == "Paris is the capital of France."


def test_smollm2_chats_as_transformers_does(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder(SMOL))
    chat = [{"role": "user", "content": "What is the capital of France? Answer in a sentence."}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    written = their_model(folder(SMOL), "llama").generate(**ids, max_new_tokens=24)
    expected = tokenizer.decode(written[0, ids["input_ids"].shape[1] :], skip_special_tokens=True)
    (ours,) = mdlm.load(folder(SMOL)).generate([chat], max_tokens=24)
    assert (ours.text, ours.finish) == (expected, "stop")


def test_the_bundled_drafter_gives_smollm2s_tokens_in_fewer_passes_than_lookup(folder):
    folder(SMOL)
    model = mdlm.load("smollm2-drafter")
    question = "Tom has 3 boxes of 12 pens and gives away 7. How many pens does he have left?"
    chats = [[{"role": "user", "content": question}]]
    (drafted,), (looked_up,) = (model.generate(chats, x, max_tokens=48) for x in (None, "lookup"))
    assert drafted.token_ids == looked_up.token_ids
    assert drafted.passes < min(looked_up.passes, drafted.tokens / 1.5)


def test_lm_eval_agrees_with_its_own_hf_model(folder, tmp_path):
    ours = evaluate(tmp_path, "mdlm", f"checkpoint={folder(SMOL)}", batch_size=4)
    theirs = evaluate(tmp_path, "hf", f"pretrained={folder(SMOL)},dtype=float32", batch_size=4)
    np.testing.assert_allclose(responses(ours, "choices"), responses(theirs, "choices"), atol=1e-3)
    assert responses(ours, "words") == responses(theirs, "words")
    assert ours["results"] == theirs["results"]
