"""95% intervals for a mean score, and for the difference of two on the same examples."""

import numpy as np
from jaxtyping import Float
from scipy import stats

Scores = Float[np.ndarray, " N"]


def score_interval(scores: Scores) -> tuple[float, float] | None:
    """Returns Wilson's interval for scores of 0 and 1, and Student's t interval for others."""
    if not np.isin(scores, (0, 1)).all():
        return student_interval(scores)
    low, high = stats.binomtest(int(scores.sum()), len(scores)).proportion_ci(method="wilson")
    return float(low), float(high)


def student_interval(values: Scores) -> tuple[float, float] | None:
    """Returns Student's t interval for the mean, or None for fewer than two values."""
    if len(values) < 2:
        return None
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return float(values.mean() - margin), float(values.mean() + margin)


def is_a_drop(differences: Scores) -> bool:
    """Returns whether paired differences are significantly below 0, one-sided at 2.5%.

    For scores of 0 and 1 it uses the exact sign test, since Student's interval is too narrow when
    few examples differ.
    """
    if np.isin(differences, (-1, 0, 1)).all():
        better, changed = np.sum(differences > 0), np.count_nonzero(differences)
        return bool(stats.binom.cdf(better, changed, 0.5) < 0.025)
    interval = student_interval(differences)
    return interval is not None and interval[1] < 0


def pass_at(samples: Float[np.ndarray, "N K"], k: int) -> float:
    """Returns pass@k, 1 - C(n - c, k) / C(n, k) for c correct samples of n (arXiv 2107.03374)."""
    count, right = samples.shape[1], samples.sum(axis=1).astype(int)
    return float(1 - stats.hypergeom.pmf(0, count, right, k).mean())
