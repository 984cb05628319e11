"""Speculative decoding with a diffusion drafter (DSpark), or with the model's own denoising."""

from typing import ClassVar

from ..denoiser import Denoiser, abilities
from ..settings import setting
from .ar import Ar


class Speculative(Ar):
    """Generates the same tokens as `ar`, several at a time. The loop is in `causal.py`.

    A causal pass over the drafted tokens predicts each next token, and those predictions are kept
    up to and including the first that differs from its draft. A model without a drafter drafts by a
    denoising pass over the last final token and masks, as Nemotron-Labs-Diffusion does.
    """

    noise: ClassVar = "mask"

    # The most drafts to verify in a pass. 0 is all that the model makes.
    draft_length: int = setting(0, low=0, static=True)

    def accepts(self, denoiser: Denoiser) -> bool:
        return "drafter" in abilities(denoiser) or super().accepts(denoiser)
