import pytest
from harness import evaluate, responses


@pytest.mark.slow
def test_lm_eval_runs_any_sampler_and_reports_its_passes(pretrained, tmp_path):
    arguments = f"checkpoint={pretrained('modernbert')},sampler=confidence,steps=2,draws=3"
    report = evaluate(tmp_path, "mdlm", arguments, batch_size=2, apply_chat_template=True)
    costs = report["config"]["mdlm"]["costs"]
    assert costs["generate_until"]["passes"] == 2 * costs["generate_until"]["rows"] == 8
    assert costs["loglikelihood"]["passes"] == (3 + 1) * 12
    assert all(-200 < score < 0 for score, _ in responses(report, "choices"))
