"""Training objectives. Each file has one loss, with its settings and its checks."""

from mdlm.data.rows import Batch
from mdlm.objectives.base import Context, Objective
from mdlm.objectives.masked import Masked, Noised, masked_nll
from mdlm.objectives.parts import row_uniform

__all__ = ["Batch", "Context", "Masked", "Noised", "Objective", "masked_nll", "row_uniform"]
