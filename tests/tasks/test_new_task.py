"""The manual's task works as one file in `mdlm/tasks/`."""

import json
import re

import pytest
from commands import ROOT, TINY, overrides

from mdlm import tasks
from mdlm.cli import train
from mdlm.eval import cli as evaluation
from mdlm.training import checks


@pytest.mark.slow
def test_a_task_in_one_file_trains_and_is_scored(tmp_path, monkeypatch):
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/extending.md").read_text(), re.M | re.S
    )
    (tmp_path / "reverse.py").write_text(next(x for x in blocks if "class Reverse(Task)" in x))
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(tmp_path)])
    monkeypatch.setitem(checks._CHOICES, "data.kind", tasks.names())
    fields = {"data.kind": "reverse", "data.problems": 2000, "data.length": 16, "train.steps": 500}
    fields |= {"data.answer_length": 8, "train.batch_size": 32, "optimizer.learning_rate": 0.01}
    train.main(["--config=arithmetic", *TINY, *overrides(fields), f"--workdir={tmp_path}/run"])
    flags = f"--checkpoint={tmp_path}/run", "--task=reverse", "--limit=32"
    evaluation.main(["score", *flags, f"--output={tmp_path}/report"])
    assert json.loads((tmp_path / "report").read_text())["samplers"][0]["score"] > 0.3
