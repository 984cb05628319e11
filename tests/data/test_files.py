"""The one reader: files as people save them, and seeded fuzzing of our parsers."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile

import pytest
from xopen import xopen

from mdlm import InputError
from mdlm.core.config import complete
from mdlm.data import parsers
from mdlm.data.files import Reading, stream_records
from mdlm.eval.benchmarks import gsm8k, prompts
from mdlm.tasks import sudoku
from mdlm.training.sources import load_source

AWKWARD = ["a", "0", " ", ",", ";", "\t", '"', "\n", "é", "\u2028", "\\", "[", "{", "😀", "\x85"]
PUZZLES = sudoku.random_puzzles(3, 81, 45, "test", 0)


def read(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    if cells := options.pop("cells", 0):
        task = sudoku.Sudoku(complete({"data.length": cells}))
        return [*task.read_prompts(folder / name, Reading())]
    return [*stream_records(folder / name, Reading(**options))]


def saved(folder, rows, rng):
    """`rows` in one of the ways that people save them, as `csv` and `json` write them."""
    spell = rng.choice([str, str.upper, str.title, " {} ".format])
    rows = [{k if k == "id" else spell(k): v for k, v in row.items()} for row in rows]
    gap = "\n" * rng.randint(1, 3)
    if rng.random() < 0.5:
        out, mark = io.StringIO(), rng.choice(",;\t")
        out.write(rng.choice(["", "\n", f"Week 3{mark}\n\n", 'My "best", so far\n', "sep=;\n"]))
        writer = csv.DictWriter(out, [*rows[0]], delimiter=mark, lineterminator=gap)
        writer.writeheader()
        writer.writerows(rows)
        name, text = rng.choice(["a.csv", "a.TSV"]), out.getvalue()
    else:
        style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 2])}
        lines = gap.join(json.dumps(row, **style) for row in rows) + gap
        name, text = (
            rng.choice(["a.json", "a.jsonl"]),
            rng.choice([lines, json.dumps(rows, **style)]),
        )
    text = rng.choice([text, text.rstrip("\n")]).replace("\n", rng.choice(["\n", "\r\n"]))
    data = text.encode(rng.choice(["utf-8", "utf-8-sig"]))
    name, data = rng.choice([(name, data), (f"{name}.gz", gzip.compress(data))])
    (folder / name).write_bytes(data)
    return folder / name


def awkward(rng):
    return "x" + "".join(rng.choices(AWKWARD, k=rng.randrange(8)))


def test_prompts_are_the_same_however_they_were_saved(tmp_path):
    for seed in range(400):
        rng = random.Random(seed)
        others = rng.choice([[], ["id"], ["id", "answer"]])
        rows = [{k: awkward(rng) for k in [*others, "prompt"]} for _ in range(rng.randint(1, 4))]
        records = stream_records(saved(tmp_path, rows, rng))
        assert [{**x.fields, "prompt": x.prompt} for x in records] == rows, seed


@pytest.mark.parametrize("fields", [["text"], ["prompt", "response"], ["question", "answer"]])
def test_corpora_are_too(tmp_path_factory, fields):
    rng = random.Random(0)
    rows = [{field: awkward(rng) for field in fields} for _ in range(30)]
    paths = [str(saved(tmp_path_factory.mktemp("corpus"), rows, rng)) for _ in range(8)]
    sources = [load_source(complete({"data.path": x, "data.length": 80})) for x in paths]
    assert len({(x.fingerprint, x.validation.tokens.tobytes()) for x in sources}) == 1


def test_benchmarks_are_too(tmp_path):
    rng, rows = random.Random(0), [{"question": "One, two;\nand?", "answer": "#### 3"}]
    for _ in range(30):
        path = str(saved(tmp_path, rows, rng))
        ((_, fields),) = prompts.read_examples(gsm8k.BENCHMARK, path, Reading())
        assert rows[0].items() <= fields.items()


def test_json_is_read_across_the_edges_of_its_window(tmp_path):
    rng = random.Random(0)
    rows = [{"prompt": awkward(rng) * rng.choice([1, 99]), "n": [1e99, None]} for _ in range(1500)]
    rows[5]["prompt"] = '"é' * 100_000
    for text in (json.dumps(rows), "\n".join(map(json.dumps, rows))):
        records = read(tmp_path, "a.json", text)
        assert [{"prompt": x.prompt, **x.fields} for x in records] == rows
    assert records[-1].where.endswith("line 1500")


@pytest.mark.parametrize(
    ("name", "content", "fields"),
    [
        ("a.txt", "\ufeff0, é \r\n\r\nb", {}),
        ("a.json", '["0, é ", "b"]', {}),
        ("a.jsonl", '{"prompt": "0, é ", "ID": 7}\n\ufeff{"Prompt": "b"}', {"ID": 7}),
        ("a.csv", "prompt\n0, é \nb", {}),
        ("a.csv", 'prompt,note\n"0, é ",x\nb', {"note": "x"}),
        ("a.csv", 'id, prompt\n1, "0, é "\n2, b', {"id": "1"}),
        ("a.csv", "prompt;;;\n0, é ;1;;3\n;;;\nb;;;", {"column 2": "1", "column 4": "3"}),
    ],
)
def test_prompt_files(tmp_path, name, content, fields):
    records = read(tmp_path, name, content)
    assert [record.prompt for record in records] == ["0, é ", "b"]
    assert records[0].fields == fields


def test_a_chat_may_spell_its_fields_in_any_case(tmp_path):
    (record,) = read(tmp_path, "a.json", '{"Messages": [{"Role": "user", "CONTENT": "a"}]}')
    assert record[:2] == ("a", {"messages": [{"role": "user", "content": "a"}]})


def test_a_title_is_left_out_with_a_note(tmp_path, capsys):
    (record,) = read(tmp_path, "a.csv", "\nWeek 3,\nid,prompt\n1,a")
    assert record.where.endswith("line 4")
    assert capsys.readouterr().err.endswith("a.csv, line 2: read 'Week 3,' as a title\n")


def test_another_encoding_is_named(tmp_path):
    for encoding in ("cp1252", "utf-16"):
        data = "prompt\ncafé".encode(encoding)
        assert read(tmp_path, "a.csv", data, encoding=encoding)[0].prompt == "café"
        with pytest.raises(InputError, match=r"a.csv is not UTF-8.*--encoding"):
            read(tmp_path, "a.csv", data)
    with pytest.raises(InputError, match="'hex' is no encoding"):
        read(tmp_path, "a.csv", data, encoding="hex")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "is empty"),
        ("a.txt.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], "cannot read"),
        ("a.json", "[]", "is empty"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt"\n{"prompt": "a"}', "line 3: not a JSON object"),
        ("a.jsonl", '{"prompt": "a"}\nnull', "line 2: not a JSON object"),
        ("a.jsonl", '{"text": "a"}', "line 1: no `prompt` field"),
        ("a.jsonl", '{"prompt": 12}', "line 1: the prompt is 12"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: .*'prompt' stands twice"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "line 1: `prompt` stands twice"),
        ("a.json", '[\n"a",\n"b"', "line 3: the array is not closed"),
        ("a.json", '[\n"a"\n"b"]', "line 3: no comma"),
        ("a.json", '["a"]\n["b"]', "line 2: more follows the array"),
        ("a.csv", "prompt,id\na,1\nb,c,2", "line 3: 3 cells"),
        ("a.csv", 'prompt\n"a\nb"\n"c\nd\ne', "line 4: bad CSV.*whole cell in quotes"),
        ("a.csv", "id,id,prompt\n1,2,a", "line 1: .*'id' appears twice"),
        ("a.csv", "id;text\n1;a", r"line 2: no `prompt` field among \['id', 'text'\]"),
        ("a.csv", "prompt\n", "no rows"),
        ("a.csv", "Prompt\nid,prompt\n1,a", "line 1: this or line 2 may be the header"),
        ("a.csv", "text,kind\nhi,greeting\nwrite,prompt\nb,c", "line 2: no `prompt` field"),
        ("a.csv", "id,prompt\n1,a\n\ufeffid,prompt\n2,b", "line 3: .*the header stands again"),
        ("a.json", '[\n{\n"prompt": "a",\n}\n]', "line 2: not a JSON object .* on line [34]"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_the_limits(tmp_path):
    def nested(depth):
        return '\n{"prompt": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert read(tmp_path, "a.json", nested(parsers.DEEPEST))
    for depth in (parsers.DEEPEST + 1, 10**6):
        with pytest.raises(InputError, match="line 2: the JSON is nested more than 100 deep"):
            read(tmp_path, "a.json", nested(depth))
    longest = "a" * parsers.LONGEST
    assert read(tmp_path, "a.txt", f"{longest}\n")[0].prompt == longest
    for name in ("a.txt", "a.csv", "a.json"):
        with pytest.raises(InputError, match="line 2: the record is longer than 16,777,216"):
            read(tmp_path, name, f'"prompt"\n"{longest}"')


def drawn(puzzle, cell, box, rule):
    rows = [puzzle[at : at + 9] for at in range(0, 81, 9)]
    rows = [box.join(cell.join(row[at : at + 3]) for at in (0, 3, 6)) + "\n" for row in rows]
    return rule.join("".join(rows[at : at + 3]) for at in (0, 3, 6))


@pytest.mark.parametrize(
    ("name", "style", "before"),
    [
        ("a.txt", ("", "", ""), ""),
        ("a.txt", ("", "", ""), "Grid 01\n"),
        ("a.txt", (" ", " | ", "------+-------+------\n"), "\n# 2026-01-05\n"),
        ("a.txt", (" ", " │ ", "──────┼───────┼──────\n"), "========\n"),
        ("a.txt", ("", "|", "\n"), ".-------.-------.\n"),
        ("a.csv", (",", ",", ",,,,,,,,\n"), ""),
        ("a.tsv", ("\t", "\t", ""), "\n"),
    ],
)
def test_puzzles_drawn_as_grids(tmp_path, name, style, before):
    records = read(tmp_path, name, "".join(before + drawn(x, *style) for x in PUZZLES), cells=81)
    assert [record.prompt for record in records] == PUZZLES
    assert records[1].fields.get("title") == (before.strip() if "0" in before else None)
    assert sudoku.parse_puzzle(drawn(PUZZLES[0], *style), 81) == PUZZLES[0]


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("top", ["", "Easy ones, 2026-01-05\n\n", "Week 3\nPuzzle,Rating\n"])
def test_puzzles_on_a_line_each(tmp_path, name, top):
    records = read(tmp_path, name, top + "".join(f"{x},1.5\n" for x in PUZZLES), cells=81)
    assert [sudoku.parse_puzzle(record.prompt, 81) for record in records] == PUZZLES


def test_no_puzzle_is_dropped_as_a_title(tmp_path):
    lines = [PUZZLES[0].replace(".", "x"), PUZZLES[1], "not a puzzle", PUZZLES[2], "the end"]
    assert [x.prompt for x in read(tmp_path, "a.txt", "\n".join(lines), cells=81)] == lines
    rows = drawn(PUZZLES[0], "", "", "").splitlines()
    for short, line in [(rows[:8], 8), ([*rows[:4], "12", *rows[5:]], 4)]:
        with pytest.raises(InputError, match=f"line {line}: the grid from line 1 ends after"):
            read(tmp_path, "a.txt", "\n".join(short), cells=81)
    with pytest.raises(InputError, match="several puzzles"):
        sudoku.parse_puzzle(" ".join(PUZZLES), 81)
    with pytest.raises(InputError, match="no puzzle beside it"):  # As a spreadsheet spoils one.
        sudoku.parse_puzzle("1.2E+15,1234341221434321", 16)


def test_a_spreadsheets_grid_has_empty_cells_for_blanks(tmp_path):
    text = drawn(PUZZLES[0], ";", ";", "").replace(".", "")
    assert read(tmp_path, "a.csv", text, cells=81)[0].prompt == PUZZLES[0]


@pytest.mark.parametrize("mark", ",\t")
@pytest.mark.parametrize("gap", [False, True])
@pytest.mark.parametrize("empty", range(9))
def test_a_spreadsheets_empty_row_is_a_row_without_clues(tmp_path, mark, gap, empty):
    puzzles = [x[: 9 * empty] + "." * 9 + x[9 * empty + 9 :] for x in PUZZLES[:2]]
    grids = [drawn(x, mark, mark, "").replace(".", "") for x in puzzles]
    text = (f"{mark * 8}\n" * gap).join(grids)
    assert [x.prompt for x in read(tmp_path, "a.csv", text, cells=81)] == puzzles


def test_comments_may_stand_anywhere_among_puzzles(tmp_path):
    text = "# note\n" * 7 + "".join(f"{x}\n# after\n" for x in PUZZLES)
    assert [x.prompt for x in read(tmp_path, "a.txt", text, cells=81)] == PUZZLES


def test_a_single_column_may_have_quotes_in_its_lines(tmp_path):
    text = 'prompt\n"Wait," she said\n"a" or "b"\n"one\n""two"""\n5" nails\n'
    expected = ['"Wait," she said', '"a" or "b"', 'one\n"two"', '5" nails']
    assert [x.prompt for x in read(tmp_path, "a.csv", text)] == expected


@pytest.mark.parametrize("suffix", ["gz", "zst", "xz", "bz2"])
def test_compressed_files_are_read_whole_or_refused(tmp_path, suffix):
    prompts = [f"prompt {i}" for i in range(50)]
    with xopen(path := tmp_path / f"a.jsonl.{suffix}", "wt", threads=0) as file:
        file.writelines(json.dumps({"prompt": x}) + "\n" for x in prompts)
    data = path.read_bytes()
    assert [x.prompt for x in read(tmp_path, path.name.upper(), data * 2)] == prompts * 2
    for damaged in (data[:-9], b"plain text"):
        with pytest.raises(InputError, match=f"cannot read .*{path.name}"):
            read(tmp_path, path.name, damaged)


def test_files_that_are_not_text_are_refused_in_any_encoding(tmp_path):
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("a.txt", "text " * 99)
    twice = bz2.compress(lzma.compress(b"text " * 99))
    for data in (archive.getvalue(), twice, "one\ntwo".encode("utf-16-le")):
        with pytest.raises(InputError, match=r"a.txt has NUL characters"):
            read(tmp_path, "a.txt", data, encoding="latin-1")
    assert read(tmp_path, "a.txt", data, encoding="utf-16-le")[1].prompt == "two"
