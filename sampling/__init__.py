"""Decoding for diffusion language models, in pure JAX. It imports nothing else of `mdlm`."""

from . import rules
from .cache import Cache
from .calls import Canvas
from .denoiser import Denoiser, Query
from .loop import decode
from .results import Decoded
from .rule import Prediction, Probe, Row, Rule, Shown, best
from .sampler import Sampler
from .settings import setting
from .stops import Stops

__all__ = [
    "Cache",
    "Canvas",
    "Decoded",
    "Denoiser",
    "Prediction",
    "Probe",
    "Query",
    "Row",
    "Rule",
    "Sampler",
    "Shown",
    "Stops",
    "best",
    "decode",
    "rules",
    "setting",
]
