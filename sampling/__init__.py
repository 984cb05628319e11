"""Decoding for diffusion language models, in pure JAX. It imports nothing else of `mdlm`."""

from .denoiser import Denoiser, Query
from .loop import Canvas, Decoded, decode
from .rule import Prediction, Row, Rule, best
from .sampler import Sampler
from .settings import setting
from .stops import Stops

__all__ = [
    "Canvas",
    "Decoded",
    "Denoiser",
    "Prediction",
    "Query",
    "Row",
    "Rule",
    "Sampler",
    "Stops",
    "best",
    "decode",
    "setting",
]
