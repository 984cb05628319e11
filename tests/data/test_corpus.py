"""Corpora of every form, their shards, and how they are packed."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from commands import TINY, json_lines
from models import tiny
from pretrained import CHAT, write_tokenizer

from mdlm import InputError
from mdlm.cli import train
from mdlm.core.config import complete
from mdlm.data import readers, shards
from mdlm.data.files import Record
from mdlm.data.pairs import Pair
from mdlm.data.rows import Batch
from mdlm.data.tokenizers import ByteTokenizer, CharTokenizer
from mdlm.eval import cli as evaluate
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.likelihood import score_continuations
from mdlm.inference.templates import make_templates
from mdlm.objectives.block import clean_pass
from mdlm.training.sources import load_source

DOCUMENTS, EOS = ["one fish", "two\nfish é", "red"], 256
STREAM = [token for text in DOCUMENTS for token in (*text.encode(), EOS)]


def source_of(path, **fields):
    fields = {f"data.{name}": value for name, value in fields.items()}
    return load_source(
        complete({"data.path": str(path), "data.length": 8, "data.held_out": 0.0} | fields)
    )


def everything(source):
    return source.train.batch(np.arange(source.train.size))


def stream_of(source):
    batch = everything(source)
    return batch.tokens[batch.present].tolist()


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def text_files(folder):
    for i, text in enumerate(DOCUMENTS):
        raw = f"\ufeff{text}".replace("\n", "\r\n").encode()
        (folder / f"{i}.txt{'.gz' * (i == 1)}").write_bytes(gzip.compress(raw) if i == 1 else raw)
    return folder


def json_files(folder):
    lines = [json.dumps({"Text": text, "id": 1}) for text in DOCUMENTS]
    (folder / "a.jsonl.gz").write_bytes(gzip.compress("\n\n".join(lines[:2]).encode()))
    (folder / "b.jsonl").write_text(lines[2])
    return folder / "*.jsonl*"


def parquet_file(folder):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"text": DOCUMENTS}), folder / "train.parquet")
    return folder / "train.parquet"


def hugging_face(folder):
    (folder / "set").mkdir()
    parquet_file(folder / "set")
    return f"hf:{folder}/set,split=train[:3],cache_dir={folder}/cache"


def tfds(folder):
    """A real builder, prepared from local files."""
    import tensorflow_datasets as tfds

    class Fish(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {"train": self._generate_examples(jsonl(folder / "fish.jsonl", DOCUMENTS))}

        def _generate_examples(self, path):
            yield from ((i, {"text": text}) for i, text in enumerate(json_lines(path)))

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    Fish(data_dir=folder, file_format="array_record").download_and_prepare(download_config=offline)
    return f"tfds:fish,data_dir={folder}"


def littered_folder(folder):
    for name in ("Thumbs.db", "desktop.ini", ".DS_Store", "0.txt~", "~$notes.docx"):
        (folder / name).write_bytes(b"\xd0\xcf\x00")
    return text_files(folder)


def json_strings(folder):
    (folder / "a.json").write_text(json.dumps(DOCUMENTS))
    return folder / "a.json"


def saved_to_disk(folder):
    import datasets

    texts = {"train": DOCUMENTS, "test": ["other"]}
    splits = {name: datasets.Dataset.from_dict({"text": x}) for name, x in texts.items()}
    datasets.DatasetDict(splits).save_to_disk(str(folder))
    assert stream_of(source_of(f"hf:{folder},split=test")) == [*b"other", EOS]
    assert stream_of(source_of(folder / "train")) == STREAM
    return folder


SOURCES = text_files, littered_folder, json_files, json_strings, parquet_file, saved_to_disk


@pytest.mark.parametrize("make", [*SOURCES, hugging_face, tfds])
def test_every_source_gives_the_same_documents(tmp_path, make):
    assert stream_of(source_of(make(tmp_path))) == STREAM


def test_tokens_cross_chunks_and_shards_and_are_prepared_once(tmp_path, monkeypatch):
    text = "".join(np.random.default_rng(0).choice([*"ab é\n"], 500))
    (tmp_path / "book").write_text(text)
    monkeypatch.setattr(readers, "_CHUNK", 7)
    monkeypatch.setattr(shards, "TOKENS_A_SHARD", 50)
    source = source_of(tmp_path / "book")
    windows = np.lib.stride_tricks.sliding_window_view([*text.encode()], 8)
    np.testing.assert_array_equal(everything(source).tokens, windows)
    assert len(list(source.train.folder.glob("tokens-*"))) > 10
    with monkeypatch.context() as patch:
        patch.setattr(ByteTokenizer, "encode_array", None)
        assert source_of(tmp_path / "book").fingerprint == source.fingerprint
    (tmp_path / "book").write_text(text[::-1] + "a")
    assert source_of(tmp_path / "book").fingerprint != source.fingerprint


@pytest.mark.parametrize("name", ["tokens-00000.bin", "about.json", "sizes.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_damaged_cache_is_prepared_again(tmp_path, name, damage):
    spec = json_files(tmp_path)
    damage(source_of(spec).train.folder / name)
    assert stream_of(source_of(spec)) == STREAM


def test_both_ways_to_pack(tmp_path):
    separated = everything(source_of(json_files(tmp_path)))
    assert separated.documents.tolist() == [
        [0] * 8,
        [0] + [1] * 7,
        [0] * 5 + [1] * 3,
        [0] + [1] * 7,
    ]
    framed = everything(source_of(json_files(tmp_path), packing="mdlm"))
    assert framed.documents is None
    assert framed.tokens[:4].tolist() == [[EOS, *STREAM[i : i + 6], EOS] for i in (0, 6, 12, 18)]


def test_a_prompt_begins_as_a_packed_row_does():
    model = LanguageModel(tiny("full"), ByteTokenizer(), complete({"data.packing": "mdlm"}))
    templates = make_templates(
        model.description, [Record(text, {}, "") for text in ("", "a")], max_tokens=1
    )
    assert [template.tokens[:-1] for template in templates] == [(EOS,), (EOS, ord("a"))]


def test_so_does_a_text_that_is_scored():
    def nats(packing, pair):
        config = complete({"data.packing": packing})
        model = LanguageModel(tiny("full"), CharTokenizer("abcd"), config)
        return score_continuations(model, [pair])[0].nats

    bare, opened = Pair([0, 1], 1), Pair([4, 0, 1], 2)
    assert nats("mdlm", bare) == nats("mdlm", opened) == nats("documents", opened)
    assert nats("mdlm", bare) != nats("documents", bare)


def test_a_templates_end_of_turn_is_a_stop(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "chat.jinja").write_text(CHAT)
    path = jsonl(tmp_path / "pairs.jsonl", [{"prompt": "the", "response": "fox"}])
    fields = {"tokenizer": str(tmp_path / "tokenizer.json"), "chat": True, "length": 48}
    source = source_of(path, chat_template=str(tmp_path / "chat.jinja"), **fields)
    turn, batch = source.tokenizer.specials["<|im_end|>"], everything(source)
    assert turn in batch.tokens[batch.targets]
    assert turn in source.tokenizer.stops and turn not in source.tokenizer.unused


def test_training_rows_are_rendered_with_the_templates_arguments(tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ mark }}{{ messages[0].content }}")
    path = jsonl(tmp_path / "pairs.jsonl", [{"prompt": "a", "response": "b"}])
    template = {"chat_template": str(tmp_path / "chat.jinja"), "chat": True}
    source = source_of(path, chat_template_kwargs='{"mark": "!"}', **template)
    assert bytes(everything(source).tokens[0, :3].tolist()) == b"!ab"


def test_grpo_keeps_a_chats_last_question_and_characters_cover_the_template(tmp_path):
    turns = [{"role": role, "content": role[-1]} for role in ("system", "assistant", "user")]
    path = jsonl(tmp_path / "chats.jsonl", [{"messages": turns}])
    fields = {"data.path": str(path), "data.tokenizer": "chars", "data.held_out": 0.0}
    sources = (load_source(complete(fields | {"objective.name": x})) for x in ("masked", "grpo"))
    assert [source.example(0).prompt for source in sources] == ["m", "r"]


def test_a_local_data_set_is_prepared_anew_when_it_changes(tmp_path):
    (tmp_path / "set").mkdir()
    for text in ("the first text", "another, longer text"):
        jsonl(tmp_path / "set/train.jsonl", [{"text": text}])
        assert stream_of(source_of(f"hf:{tmp_path}/set,cache_dir={tmp_path}/cache")) == [
            *text.encode(),
            EOS,
        ]


@pytest.mark.parametrize("kind", ["full", "hybrid"])
def test_a_document_sees_no_other(kind):
    @jax.jit
    def logits(batch):
        clean = clean_pass(tiny(kind), batch)
        return clean.denoiser(
            batch.query(batch.tokens), 12
        ), clean.next_logits and clean.next_logits.whole()

    tokens = np.array([[0, 1, 2, 3, 0, 4, 1, 2, 3, 0, 1, 2], [3, 3, 3, 1, 1, 4, 1, 2, 3, 0, 1, 2]])
    packed = Batch.of(tokens)._replace(documents=np.tile(np.arange(12) // 6, (2, 1)))
    for separated in jax.tree.leaves(logits(packed)):
        np.testing.assert_allclose(separated[0, 6:], separated[1, 6:], atol=1e-5)
    joined = logits(packed._replace(documents=0 * packed.documents))[0]
    assert np.abs(joined[0, 6:] - joined[1, 6:]).max() > 0.01


def test_each_assistant_turn_is_an_example_that_sees_no_later_turn(tmp_path):
    def rows(last):
        turns = zip(["user", "assistant"] * 2, ["a", "b", last, last], strict=True)
        chat = {"messages": [{"role": role, "content": text} for role, text in turns]}
        return everything(source_of(jsonl(tmp_path / f"{last}.jsonl", [chat]), length=64))

    first, other = rows("c"), rows("ddd")
    np.testing.assert_array_equal(first.tokens[0], other.tokens[0])
    assert first.tokens[first.answers(EOS)].tolist() == [ord("b"), EOS, ord("c"), EOS]
    prompt = bytes(first.tokens[1, ~first.targets[1]].tolist())
    assert prompt == b"User: a\nAssistant: b\nUser: c\nAssistant:\n"


def test_questions_are_asked_as_in_the_benchmark_and_long_ones_are_counted(tmp_path, capsys):
    path = jsonl(
        tmp_path / "q.jsonl",
        [{"question": "1+1?", "answer": 2}, {"question": "?" * 99, "answer": ""}],
    )
    source = source_of(path, length=32, skip_long=True)
    assert source.example(0)[:2] == ("Question: 1+1?\nAnswer:", {"answer": 2, "response": " 2"})
    assert source.train.size == 1 and "left out 1 of 2" in capsys.readouterr().err


@pytest.mark.slow
def test_documents_train_and_their_held_out_source_is_scored(tmp_path):
    (tmp_path / "valid").mkdir()
    data = jsonl(tmp_path / "train.jsonl", [{"body": text} for text in DOCUMENTS * 20])
    flags = [
        f"--config.data.path={data}",
        f"--config.data.validation_path={text_files(tmp_path / 'valid')}",
    ]
    train.main(
        ["--config=text", *TINY, *flags, "--config.data.field=body", f"--workdir={tmp_path}/run"]
    )
    evaluate.main(["likelihood", f"--checkpoint={tmp_path}/run", f"--output={tmp_path}/r.json"])
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["tokens"], report["bytes"]) == (len(STREAM), len(STREAM) - 3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt.gz", gzip.compress(b"text " * 99, mtime=0)[:-9], "cannot read .*a.txt.gz"),
        ("a.parquet", b"PAR1", "cannot read .*a.parquet"),
        ("a.txt", b"caf\xe9", "--config.data.encoding"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: no `text`"),
        ("a.jsonl", b'{"body": "b"}', "--config.data.field"),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', "line 1: `messages` is no chat"),
        ("a.jsonl", b"\n", "has no examples"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        source_of(tmp_path / name)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{}/*.txt", "no file matches"),
        ("tfds:lm1b,data_dir={}", "is not prepared .*; run `tfds build lm1b"),
        ("hf:nobody/nothing,cache_dir={}", "cannot load the data set"),
        ("hf:nobody/nothing,test", "split=test"),
    ],
)
def test_bad_sources(tmp_path, spec, message):
    with pytest.raises(InputError, match=message):
        source_of(spec.format(tmp_path))


@pytest.mark.slow
def test_ten_times_the_corpus_takes_the_same_memory(tmp_path):
    code = (
        "import itertools, sys; from mdlm.core.config import complete;"
        "from mdlm.training import sources; from mdlm.data import pipeline;"
        "rows = sources.load_source(complete({'data.path': sys.argv[1]})).train;"
        "list(itertools.islice(pipeline.batches(rows, batch_size=64, seed=0, start=0), 50));"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peaks = []
    for megabytes in (20, 200):
        (path := tmp_path / "corpus.txt").write_bytes(b"some text\n" * 100_000 * megabytes)
        peaks.append(int(subprocess.check_output([sys.executable, "-c", code, path])))
    assert peaks[1] < 1.2 * peaks[0]
