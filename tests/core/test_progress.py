from mdlm.core import progress


def test_a_log_gets_whole_lines_now_and_then(capsys, monkeypatch):
    assert sum(progress.progress(range(1000), desc="Counting")) == 499_500
    assert capsys.readouterr().err.count("\n") == 1
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    list(progress.progress(range(3), desc="Counting"))
    err = capsys.readouterr().err
    assert "\r" not in err
    assert [line.split()[2] for line in err.splitlines()] == ["0/3", "1/3", "2/3", "3/3"]
