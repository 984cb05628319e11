"""What a check is, and how it compares its result with a reference."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from mdlm.eval.bench.timing import Result, is_exact

Check = Callable[[], Result]  # Returns its figures, or raises an exception.


class CheckFailed(Exception):
    """A check ran to its end and got a wrong result."""

    def __init__(self, message: str, figures: Result | None = None) -> None:
        super().__init__(message)
        self.figures = figures or {}


def tolerance(dtype: str, rounded: float) -> float:
    """The largest relative error allowed: `rounded`, unless the arithmetic is true float32.

    By default, GPUs and TPUs round the inputs of a float32 matrix product to TF32 or bfloat16.
    """
    return 1e-4 if is_exact(dtype) else rounded


def relative_error(found: ArrayLike, expected: ArrayLike) -> float:
    """The largest relative error of any vector along the last axis.

    One norm over the whole array would hide a wrong mask at a few positions. The divisor is at
    least the root mean square of the vectors' norms, because some vectors should be zero.
    """
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    errors, norms = (np.linalg.norm(x, axis=-1) for x in (found - expected, expected))
    return float(np.max(errors / np.maximum(norms, np.sqrt(np.mean(norms**2)))))


def within(limit: float, errors: Mapping[str, float], **others: Any) -> Result:
    """Returns the figures for the report, or raises if an error is above `limit` or is NaN."""
    figures = {name: error if np.isfinite(error) else None for name, error in errors.items()}
    figures |= {"tolerance": limit, **others}
    for name, error in errors.items():
        if not error <= limit:
            raise CheckFailed(f"{name} is {error:.3g}, and the tolerance is {limit:g}", figures)
    return figures
