"""Control characters in generated text and file names never reach a terminal."""

import sys

import pytest

from mdlm.cli.sample import main
from mdlm.core.progress import escaped, progress, say_once
from mdlm.eval.table import aligned

RAW, SHOWN = "a\x1b[2J\r\x9b", r"a\x1b[2J\r\x9b"


def test_only_control_characters_are_escaped():
    assert escaped("\0\x08\x0b\x1f\x7f\x80\x9f\udc9b") == r"\x00\x08\x0b\x1f\x7f\x80\x9f\udc9b"
    assert escaped("\t\n ~\xa0é日\\\u200d") == "\t\n ~\xa0é日\\\u200d"


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize(("terminal", "text"), [(True, SHOWN), (False, RAW)])
def test_a_terminal_gets_escapes_and_a_pipe_the_exact_text(
    text_run, capsys, monkeypatch, samples, terminal, text
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    flags = f"--infill={RAW}<mask>", f"--num_samples={samples}"
    main([f"--checkpoint={text_run}", *flags])
    assert capsys.readouterr().out.count(text) == samples


def test_errors_notes_bars_and_tables_are_escaped(refused, capsys):
    assert SHOWN in refused(main, f"--checkpoint={RAW}")
    say_once(RAW)
    list(progress(range(1), desc=RAW))
    assert capsys.readouterr().err.count(SHOWN) == 2
    assert aligned({"run": [RAW]}).split("\n") == ["run".ljust(14), "-" * 14, SHOWN]
