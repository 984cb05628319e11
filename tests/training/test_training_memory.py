"""What training needs on an H100, by XLA's GPU compiler. No GPU is used."""

from importlib import util

import llada
import pytest

from mdlm.parallel.chips import simulated_devices
from mdlm.training import dry_run
from mdlm.training.dry_run import Plan, plan
from mdlm.training.recipe import load_recipe
from mdlm.training.rollouts import abstract_train_batch

needs_compiler = pytest.mark.skipif(
    not any(util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)),
    reason="needs the `chips` extra",
)
ROWS, LENGTH = 64, 512
ALL_LOGITS = 4 * ROWS * LENGTH * llada.CONFIG["vocab_size"]  # 16.6 GB.


@pytest.fixture(scope="module")
def llada_8b(tmp_path_factory):
    return llada.write_description(tmp_path_factory.mktemp("8b"))


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """With LLaDA's vocabulary and two narrow layers, so that the logits take most of the memory."""
    return llada.write_description(tmp_path_factory.mktemp("narrow"), **llada.SMALL)


def h100_plan(recipe, init, fields, devices=1):
    fields = {"init": init, "data.length": 1024} | fields
    config = load_recipe(recipe, {name: str(value) for name, value in fields.items()}, None)
    found = plan(config, devices=simulated_devices("h100", devices))
    print(found)
    return found


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("recipe", "fields"),
    [
        ("text:distill", {"objective.teacher_steps": 2}),
        ("text:trajectory", {"objective.data_weight": 0}),
        ("text:grpo", {"rollout.group": 2}),
    ],
)
def test_post_training_holds_neither_all_logits_nor_a_second_base(
    narrow, monkeypatch, recipe, fields
):
    # The sampling loop is slow to compile and has its own tests. What it returns is still counted.
    monkeypatch.setattr(
        dry_run, "abstract_train_batch", lambda *x: (abstract_train_batch(*x)[0], [])
    )
    sizes = {"train.batch_size": ROWS, "data.length": LENGTH, "rollout.updates": 1}
    found = h100_plan(recipe, narrow, fields | sizes | {"model.lora_rank": 2})
    assert found.peak < ALL_LOGITS / 2
    assert found.state == pytest.approx(2 * found.parameters, rel=0.01)


@pytest.mark.slow
@needs_compiler
def test_an_8b_model_is_distilled_with_lora_on_one_chip_rollouts_included(llada_8b):
    found = h100_plan("text:trajectory", llada_8b, {"model.lora_rank": 16})
    assert 16e9 < found.state < 17e9 and found.peak < 28e9 and "It fits" in str(found)


@pytest.mark.slow
@needs_compiler
def test_an_8b_model_is_fine_tuned_whole_on_8_chips(llada_8b):
    found = h100_plan("text", llada_8b, {}, devices=8)
    assert found.state == pytest.approx(16 * found.parameters / 8, rel=0.01)
    assert found.state < found.peak < 30e9 and "does not fit" not in str(found)


@pytest.mark.parametrize(
    ("state", "peak", "fix"),
    [(20, 80, None), (20, 81, "train.batch_size"), (70, 81, "model.lora_rank")],
)
def test_a_dry_run_says_when_the_peak_exceeds_the_chip(state, peak, fix):
    sizes = {"state": state * 10**9, "peak": peak * 10**9, "capacity": 80 * 10**9}
    printed = str(Plan({"data": 1}, 5, 5, 1, 1, largest_gather=0, **sizes))
    assert f"\nbytes per device: {peak * 10**9:,} " in printed
    assert ("does not fit in the 80.0 GB" in printed) == bool(fix)
    assert fix is None or fix in printed.splitlines()[-1]
