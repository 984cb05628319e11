"""Damaged files and records of any shape are read, or refused in one line that names the file."""

import csv
import gzip
import io
import json

import pytest
from chats import CHATS, turn
from fuzzing import fuzz, mutated

from mdlm import InputError
from mdlm.core.config import complete
from mdlm.data import chat, layouts, pairs
from mdlm.data.files import Reading, stream_fields, stream_records
from mdlm.data.tokenizers import ByteTokenizer
from mdlm.tasks import sudoku

PIECES = [x.encode() for x in [*'a0 ,;\t"\n\r\\[]{}:#.|-é\0\x1f\u2028\ufeff', "null", "1e999"]]
PIECES += [b"\xff", b"\\ud800", b"[" * 5000, b'"' * 5001, b"9" * 5000, b"," * 5000, b"prompt"]
PUZZLES = sudoku.random_puzzles(2, 81, 45, "test", 0)
RECORDS = [
    *CHATS.values(),
    {"prompt": "a", "response": "b", "system": "c"},
    {"question": "a", "answer": 1},
    {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
    {"prompt": [turn("user", [{"type": "text", "text": "a"}])], "completion": [turn("ai", "b")]},
]
KEYS = [*layouts.FIELDS, "tool_calls", "function_call", "function", "thinking", "type", "train"]
VALUES = [None, True, 0, 1.5, "", "a", "[]", "{}", "[1]", "</think>", "\ud800", [], {}, [[]], [{}]]
TEMPLATE = "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}<think>"


def named(path, read):
    try:
        read()
    except InputError as error:
        assert path.name in str(error) and "; " in str(error)
        raise


def use(path):
    tokenizer = chat.with_template(ByteTokenizer(), TEMPLATE)
    for where, fields in stream_fields(path, Reading()):
        for record in pairs.pair_records(where, fields, as_chat=False):
            pairs.encode_pair(record, tokenizer)
    assert all(isinstance(record.prompt, str) for record in stream_records(path))


def damaged(rng, name, text):
    data = mutated(rng, text.encode(), PIECES)
    return (
        (f"{name}.gz", mutated(rng, gzip.compress(data), PIECES))
        if rng.random() < 0.1
        else (name, data)
    )


def records_file(rng):
    records = rng.choices(RECORDS, k=rng.randint(1, 3))
    if rng.random() < 0.5:
        text = rng.choice([json.dumps(records, indent=1), "\n".join(map(json.dumps, records))])
        return damaged(rng, "a.json", text)
    rows = [["prompt", "response"], ['a "b"', "c,\nd"], ["e", ""]]
    width = rng.randint(1, 2)
    csv.writer(text := io.StringIO(), delimiter=rng.choice(",;\t")).writerows(
        x[:width] for x in rows
    )
    return damaged(rng, "a.csv", text.getvalue())


def reshaped_record(rng):
    def reshaped(value):
        if rng.random() < 0.04:
            return rng.choice([*VALUES, json.dumps(value), [value]])
        if isinstance(value, dict):
            added = {rng.choice(KEYS): rng.choice(VALUES)} if rng.random() < 0.3 else {}
            return {k: reshaped(x) for k, x in value.items() if rng.random() > 0.03} | added
        return [*map(reshaped, value)] if isinstance(value, list) else value

    return "a.jsonl", json.dumps(reshaped(rng.choice(RECORDS))).encode()


@pytest.mark.parametrize("make", [records_file, reshaped_record])
def test_records(tmp_path, make):
    def check(case):
        (path := tmp_path / case[0]).write_bytes(case[1])
        named(path, lambda: use(path))

    assert len(fuzz(make, check, cases=600)) == 2


def test_puzzles(tmp_path):
    task = sudoku.Sudoku(complete({"data.length": 81}))

    def make(rng):
        mark, rule = rng.choice(["", " ", ",", "\t"]), rng.choice(["", "---\n", ",,,,,,,,\n"])
        rows = [mark.join(x[at : at + 9]) + "\n" for x in PUZZLES for at in range(0, 81, 9)]
        grids = "Grid\n" + "".join(row + rule * (i % 3 == 2) for i, row in enumerate(rows))
        text = rng.choice([grids, "puzzle,id\n" + "".join(f"{x},1\n" for x in PUZZLES)])
        return damaged(rng, rng.choice(["a.txt", "a.csv"]), text)

    def check(case):
        (path := tmp_path / case[0]).write_bytes(case[1])
        named(path, lambda: [*task.read_prompts(path, Reading())])
        for record in task.read_prompts(path, Reading()):
            assert len(sudoku.parse_puzzle(record.prompt, 81)) == 81

    assert len(fuzz(make, check, cases=600)) == 2
