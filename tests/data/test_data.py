import itertools

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from mdlm import InputError
from mdlm.core.config import complete
from mdlm.data.pipeline import batches
from mdlm.data.rows import Examples
from mdlm.data.tokenizers import CharTokenizer, tokenizer_from_json
from mdlm.inference.prompts import continuation_template, infill_template
from mdlm.training import sources
from mdlm.training.sources import load_source

TRICKY = "a <mask> or [MASK], then <|endoftext|> and é 日本 too"


def make_tokenizer(name, text):
    data = complete({"data.tokenizer": name}).data
    return CharTokenizer("".join({*text})) if name == "chars" else sources.make_tokenizer(data)


def trained_bpe(folder, kind):
    inner = tokenizers.Tokenizer(models.BPE(unk_token="[UNK]"))
    alphabet = []
    if kind == "byte level":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = ["[UNK]", "[MASK]", "<mask>", "<|endoftext|>"]
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=special, initial_alphabet=alphabet)
    inner.train_from_iterator([" ".join(TRICKY), "a or then and too"], trainer)
    inner.enable_truncation(3)
    inner.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture(params=["bytes", "chars", "byte level", "metaspace"])
def tokenizer(request, tmp_path):
    built_in = request.param in ("bytes", "chars")
    made = make_tokenizer(
        request.param if built_in else trained_bpe(tmp_path, request.param), TRICKY
    )
    return tokenizer_from_json(made.to_json())


def test_text_is_literal_and_comes_back_unchanged(tokenizer):
    ids = tokenizer.encode(TRICKY)
    assert not {tokenizer.mask_id, tokenizer.eos_id, *tokenizer.unused} & set(ids)
    assert tokenizer.decode(ids) == TRICKY


def test_a_continuation_keeps_its_first_space(tokenizer):
    ids = tokenizer.encode_prompt("a or")
    template = continuation_template("a or", ids, tokenizer.mask_id, 32, 8, usual=32, block_size=0)
    written = tokenizer.encode("a or then too")[template.context :]
    assert template.render(written, tokenizer) == " then too"
    assert b"".join(map(tokenizer.piece, written)) == b" then too"


def test_given_text_survives_whatever_fills_the_gaps():
    tokenizer = make_tokenizer("bytes", "")
    template = infill_template("<mask>é <masked> <mask:2><mask>日<mask>", tokenizer, 32)
    assert template.render(list(b"\xc3abc\xe6"), tokenizer) == "\ufffdé <masked> abc日\ufffd"


def test_characters_outside_the_vocabulary_are_named(tmp_path):
    for name in ("chars", trained_bpe(tmp_path, "metaspace")):
        with pytest.raises(InputError, match="'ß' is not in the vocabulary"):
            make_tokenizer(name, TRICKY).encode("a ß")


def test_a_tokenizer_without_an_unknown_token_drops_nothing_silently(tmp_path):
    inner = tokenizers.Tokenizer(models.BPE({"t": 0, "o": 1}, []))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(InputError, match="'oZt' is not in the vocabulary"):
        make_tokenizer(str(tmp_path), "").encode("to oZt to")


def test_held_out_text_is_the_end_of_the_file_and_never_trained_on(tmp_path):
    (tmp_path / "text").write_text("a" * 89 + "b" + "c" * 10)
    source = load_source(complete({"data.path": str(tmp_path / "text"), "data.length": 8}))
    assert set(source.train.batch(np.arange(source.train.size)).tokens.flat) == set(b"ab")
    assert np.where(*source.validation[1::-1], -1).tolist() == [[99] * 8, [99, 99] + [-1] * 6]


def test_each_epoch_has_every_row_once_and_a_restart_continues_the_order():
    def order(start, count):
        data = batches(Examples.of(np.arange(10)[:, None]), batch_size=4, seed=0, start=start)
        return [int(row[0]) for _, batch in itertools.islice(data, count) for row in batch.tokens]

    rows = order(0, 5)
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert rows[:10] != rows[10:]
    assert order(2, 3) == rows[8:]
