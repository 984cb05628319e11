"""Self-speculative decoding, after Nemotron-Labs-Diffusion."""

from typing import ClassVar

from .ar import Ar


class Speculative(Ar):
    """Generates the same tokens as `ar`, from one to a whole block of them per two passes.

    A denoising pass over the last final token, followed by masks, drafts a block. A causal pass
    over the draft predicts each next token, and those predictions are kept up to and including the
    first that differs from the draft. The loop is in `causal.py`.
    """

    noise: ClassVar = "mask"
