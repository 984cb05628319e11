import html
import json
import os
import re
import shutil
import subprocess

import pytest

import mdlm
from mdlm.cli.sample import main
from mdlm.inference.trace.steps import Cell, Step
from mdlm.inference.trace.terminal import draw
from mdlm.inference.trace.watch import render_page
from mdlm.tasks import sudoku

HOSTILE = "</script><b>&amp; [red]TRACE_DATA"


def stored(page):
    return json.loads(re.search(r'application/json">(.*?)</script>', page)[1])


@pytest.mark.slow
def test_a_trace_shows_every_state_and_ends_in_the_answer(sudoku_run, tmp_path, capsys):
    (puzzle,) = sudoku.random_puzzles(1, 16, 13, "test", 0)
    flags = [f"--checkpoint={sudoku_run}", "--config=asrd", f"--prompt={puzzle}"]
    main([*flags, "--config.anchor_after=8", f"--trace={tmp_path}/out.html", "--live"])
    out, err = capsys.readouterr()
    page = (tmp_path / "out.html").read_text()
    steps = stored(page)["steps"]
    (result,) = mdlm.load(sudoku_run).generate(puzzle, "asrd", anchor_after=8)
    assert "".join(text for text, _, _ in steps[-1][0]) == out.strip() == result.text
    assert "".join(text or "." for text, _, _ in steps[0][0]) == puzzle
    assert steps[-1][1] == result.passes and f"{result.passes} passes" in err
    statuses = {status for cells, _ in steps for _, status, _ in cells}
    assert statuses == {"given", "masked", "new", "drafted", "anchored", "back"}
    assert not re.search(r"\b(src|href)=|url\(|https?:", page)


def test_running_text_shows_whole_characters(text_run, tmp_path):
    flags = "--prompt=é日 fox", "--max_tokens=2", f"--trace={tmp_path}/out.html"
    main([f"--checkpoint={text_run}", *flags])
    trace = stored((tmp_path / "out.html").read_text())
    assert not trace["grid"] and "".join(cell[0] for cell in trace["steps"][0][0]) == "é日 fox"


def test_users_text_stays_text():
    step = Step([Cell(HOSTILE, "given", None), Cell("\x1b[2J", "new", 0.5)], 1)
    page = render_page([step], HOSTILE, grid=False)
    assert "<b>" not in page
    assert stored(page)["title"] == stored(page)["steps"][0][0][0][0] == HOSTILE
    assert f"{HOSTILE}\\x1b[2J" in draw(step, 0, grid=False).plain


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_the_page_plays_to_its_end_in_a_browser(tmp_path):
    steps = [Step([Cell("", "masked", None)], 0), Step([Cell(HOSTILE, "new", 0.5)], 3)]
    (tmp_path / "out.html").write_text(render_page(steps, HOSTILE, grid=False), encoding="utf-8")
    command = ["chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)  # It does not start as root otherwise.
    command += ["--virtual-time-budget=5000", "--dump-dom", (tmp_path / "out.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "Step 1 of 1 · 3 passes" in dom
    assert re.search(r'<span class="new"[^>]*>(.*?)</span></div>\n<small', dom)[1] == html.escape(
        HOSTILE
    )
