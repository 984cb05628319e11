import json
from types import SimpleNamespace

import pytest
from harness import command, evaluate, responses, write_tasks
from jobs import two_hosts

from mdlm import InputError


@pytest.mark.slow
def test_lm_eval_runs_any_sampler_and_reports_its_passes(pretrained, tmp_path):
    arguments = f"checkpoint={pretrained('modernbert')},sampler=confidence,steps=2,draws=3"
    arguments += ",trust_remote_code=True,max_new_tokens=5"
    report = evaluate(tmp_path, "mdlm", arguments, batch_size=2, apply_chat_template=True)
    costs = report["config"]["mdlm"]["costs"]
    assert costs["generate_until"]["passes"] == 2 * costs["generate_until"]["rows"] == 8
    assert costs["loglikelihood"]["passes"] == (3 + 1) * 12
    assert all(-200 < score < 0 for score, _ in responses(report, "choices"))


@pytest.mark.slow
def test_the_default_length_shrinks_to_fit_a_short_model(text_run, capsys):
    from mdlm.eval.harness import Harness

    harness = Harness(str(text_run), "threshold")
    requests = [SimpleNamespace(args=(text, {})) for text in ("the quick", "x" * 40)]
    assert 0 < len(harness.generate_until(requests)[1]) <= 8
    assert "fewer than 256 tokens" in capsys.readouterr().err
    with pytest.raises(InputError, match="the prompt is too long"):
        harness.generate_until([*requests, SimpleNamespace(args=("x" * 48, {"until": "."}))])
    assert harness.get_model_info()["mdlm"]["costs"]["generate_until"]["rows"] == 2


@pytest.mark.slow
def test_two_processes_share_a_model_and_write_one_report(pretrained, tmp_path):
    arguments = {"checkpoint": str(pretrained("modernbert")), "stop_last": True}
    flags = ["--model=mdlm", "--model_args", json.dumps(arguments), "--tasks=words"]
    flags += [f"--include_path={write_tasks(tmp_path)}", f"--output_path={tmp_path}/reports"]
    jobs = two_hosts(command, *flags, "--trust_remote_code", "--config.mesh.tensor=2")
    first, second = (job.done() for job in jobs)
    assert "exact_match" in first and "exact_match" not in second
    (path,) = (tmp_path / "reports").rglob("*.json")
    about = json.loads(path.read_text())["config"]["mdlm"]
    assert about["mesh"]["tensor"] == 2
    assert about["costs"]["generate_until"]["passes"] == 4 * 6  # The task's max_new_tokens.
