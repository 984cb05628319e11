"""Self-speculation, after Nemotron-Labs-Diffusion."""

from typing import ClassVar

from .ar import Ar


class Speculative(Ar):
    """The tokens of `ar`, from 1 to a block of them for two passes: see `causal.py`.

    A denoising pass over [lead, M, ..., M] drafts a block. A causal pass over the draft predicts
    each next token, and those are kept up to and including the first that differs from the draft.
    """

    noise: ClassVar = "mask"
