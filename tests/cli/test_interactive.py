import io

import pytest
from servers import chat_model

from mdlm.cli import interactive, sample


def test_a_chat_keeps_its_history_and_its_programs_and_survives_a_bad_line(
    monkeypatch, capsys, compiles
):
    model, chat, expected = chat_model("hybrid", sampler="ar"), [], []
    monkeypatch.setattr(interactive, "load_model", lambda *_: model)
    monkeypatch.setattr("sys.stdin", io.StringIO("ab\n\nxyz\ndd\n/clear\nab\n"))
    sample.main(["--checkpoint=none", "--interactive", "--max_tokens=6", "--config.temperature=2"])
    assert sum("advance" in name for name in compiles) <= 1
    out, err = capsys.readouterr()
    for line in ("ab", "dd"):
        chat.append({"role": "user", "content": line})
        expected.append(model.generate([chat], max_tokens=6, temperature=2)[0].text)
        chat.append({"role": "assistant", "content": expected[-1]})
    assert out.splitlines() == [*expected, expected[0]]
    assert err.count("error: ") == 1 and err.count(" passes, ") == 3


@pytest.mark.parametrize("flag", ["--prompt=a", "--output=a.jsonl", "--num_samples=2"])
def test_flags_that_a_chat_cannot_use_are_refused(refused, flag):
    assert flag.partition("=")[0] in refused(
        sample.main, "--checkpoint=none", "--interactive", flag
    )
