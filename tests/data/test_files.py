"""The one reader: files as people save them, and seeded fuzzing of our parsers."""

import csv
import gzip
import io
import json
import random

import pytest

from mdlm import InputError
from mdlm.core.config import complete
from mdlm.data import parsers
from mdlm.data.files import stream_records
from mdlm.eval.benchmarks import gsm8k, prompts
from mdlm.tasks import sudoku
from mdlm.training.sources import load_source

AWKWARD = ["a", "0", " ", ",", ";", "\t", '"', "\n", "é", "\u2028", "\\", "[", "{", "😀", "\x85"]
PUZZLES = sudoku.random_puzzles(3, 81, 45, "test", 0)


def read(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    if cells := options.pop("cells", 0):
        task = sudoku.Sudoku(complete({"data.length": cells}))
        return [*task.read_prompts(folder / name, "utf-8")]
    return [*stream_records(folder / name, **options)]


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
        ((_, fields),) = prompts.read_examples(gsm8k.BENCHMARK, path, "utf-8")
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
    for short, line in [(rows[:8], 8), ([*rows[:4], "12", *rows[5:]], 5)]:
        with pytest.raises(InputError, match=f"line {line}: the grid from line 1 ends after"):
            read(tmp_path, "a.txt", "\n".join(short), cells=81)
    with pytest.raises(InputError, match="several puzzles"):
        sudoku.parse_puzzle(" ".join(PUZZLES), 81)
    with pytest.raises(InputError, match="no puzzle beside it"):  # As a spreadsheet spoils one.
        sudoku.parse_puzzle("1.2E+15,1234341221434321", 16)


def test_a_spreadsheets_grid_has_empty_cells_for_blanks(tmp_path):
    text = drawn(PUZZLES[0], ";", ";", "").replace(".", "")
    assert read(tmp_path, "a.csv", text, cells=81)[0].prompt == PUZZLES[0]


def test_a_damaged_file_is_read_or_refused_by_name(tmp_path):
    outcomes = set()
    for seed in range(900):
        rng, cells = random.Random(seed), 81 * (seed % 2)
        path = saved(tmp_path, [{"id": awkward(rng), "prompt": x} for x in PUZZLES], rng)
        if seed % 3 == 0:
            (path := tmp_path / "a.txt").write_text("Grid\n" + drawn(PUZZLES[0], " ", "|", "--\n"))
        data = bytearray(path.read_bytes())
        for _ in range(rng.randint(1, 4)):
            at, junk = rng.randrange(len(data)), rng.choice([*AWKWARD, "", "\0", "\r", "]", "}"])
            data[at : at + rng.randrange(4)] = junk.encode()
        try:
            records = read(tmp_path, path.name, bytes(data), cells=cells)
            outcomes |= {type(record.prompt) for record in records}
        except InputError as error:
            assert path.name in str(error) and "; " in str(error) and "\n" not in str(error), seed
            outcomes.add(InputError)
    assert outcomes == {str, InputError}
