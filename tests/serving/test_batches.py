"""One compiled program serves every step of a batch."""

import jax
import pytest
from servers import chat_model

from mdlm.serving.limits import Limits
from mdlm.serving.planning import Planner
from mdlm.serving.requests import TextBody


@pytest.mark.parametrize(
    ("kind", "sampler"),
    [
        ("full", "less+asrd"),
        ("block", "klass"),
        ("hybrid", "speculative"),
        ("ar", "lookup"),
        ("wedlm", "wedlm"),
        ("reflect", "reflect"),
        ("edit", "edit"),
    ],
)
def test_a_new_state_has_no_weak_types(kind, sampler):
    """They turn strong when rows move between batches, and the step would then compile again."""
    planner = Planner(chat_model(kind, sampler=sampler), Limits(), None, {})
    (completion,) = planner.completions(TextBody(prompt="ab", max_tokens=4))
    job = completion.job
    state = jax.eval_shape(job.program().begin, job.canvas, job.requests)
    assert not [path for path, x in jax.tree.leaves_with_path(state) if x.weak_type]
