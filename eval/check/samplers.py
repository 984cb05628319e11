"""Runs every built-in sampler on a model that it fits."""

import dataclasses
import functools
import statistics
from typing import Any

from mdlm.core.errors import InputError
from mdlm.eval.bench.setup import PASSAGE, writer
from mdlm.eval.bench.timing import Result
from mdlm.eval.check.models import small_model
from mdlm.eval.check.outcome import Check, CheckFailed
from mdlm.inference.generation import make_sampler
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.loading import load_stacked
from mdlm.inference.templates import continuation
from mdlm.model.params import params_of, with_params
from mdlm.model.transformer import Transformer
from mdlm.sampling import rules
from mdlm.tasks import sudoku

_TRAINED, _PUZZLES, _BLANKS, _TOKENS = "tiny-sudoku", 8, 12, 24
_SHAPE = {"model.width": 64, "model.layers": 2, "model.heads": 2, "data.length": 64}
_CAUSAL = {"model.block_size": 8, "objective.next_token": True}
_UNIFORM = {"objective.name": "uniform"}
_GEMMA = {"objective.uniform_loss": "cross_entropy", "model.self_conditioning": True}
# Kinds of model with random weights, for the samplers that the trained model does not fit.
_KINDS: dict[str, dict[str, Any]] = {
    "hybrid": _CAUSAL,
    "wedlm": _CAUSAL | {"model.reordering": True},
    "uniform": _UNIFORM,
    "gemma": _CAUSAL | _UNIFORM | _GEMMA | {"model.decoder_layers": 1},
    "reflect": {"objective.name": "reflective", "model.history": True},
    "edit": {"objective.name": "edit"},
}


def checks() -> dict[str, Check]:
    each = {name: functools.partial(run_sampler, name) for name in rules.names()}
    return each | {"block_cache": functools.partial(_continue_text, "hybrid", "confidence")}


def run_sampler(name: str) -> Result:
    kind = fitting_kind(name)
    return _solve_puzzles(name) if kind == _TRAINED else _continue_text(kind, name)


def fitting_kind(name: str) -> str:
    """The first kind of model that accepts the sampler."""
    for kind in (_TRAINED, *_KINDS):
        model = _model(kind)
        try:
            make_sampler(model, name, {})
        except InputError:
            continue
        return kind
    raise CheckFailed("this sampler fits none of the models that the check has")


@functools.cache
def _model(kind: str) -> LanguageModel:
    if kind != _TRAINED:
        return small_model(_SHAPE | _KINDS[kind])
    model = load_stacked(kind, None, None, mesh={})  # On all devices, as `mdlm-sample` loads it.
    assert isinstance(model.denoiser, Transformer)
    scanned = dataclasses.replace(model.denoiser.config, unroll=False)  # It compiles sooner.
    return dataclasses.replace(model, denoiser=with_params(scanned, params_of(model.denoiser)))


def _solve_puzzles(name: str) -> Result:
    """The puzzles are easy enough for any sampler, so a failure is one of the computation."""
    puzzles = sudoku.random_puzzles(_PUZZLES, 81, _BLANKS, "test", 0)
    results = _model(_TRAINED).generate(puzzles, name, temperature=0.0, steps=4 * _BLANKS)
    solved = sum(sudoku.solves(x.text, x.prompt) for x in results)
    passes = statistics.fmean(x.passes for x in results)
    figures = {"model": _TRAINED, "solved": solved, "puzzles": _PUZZLES, "passes": passes}
    if solved < 0.75 * _PUZZLES:
        raise CheckFailed(f"it solved only {solved} of {_PUZZLES} easy puzzles", figures)
    return figures


def _continue_text(kind: str, name: str) -> Result:
    """Random weights have no right answer, but the text must be complete and repeatable."""
    model = _model(kind)
    ids = model.tokenizer.encode(PASSAGE)
    templates = [continuation(model.description, "", ids[:n], _TOKENS) for n in (5, 16)]
    write = writer(model, templates, name)
    results = write()
    figures = {"model": kind, "passes": statistics.fmean(x.passes for x in results)}
    if any(len(x.text) != _TOKENS for x in results):  # Each token is one character.
        raise CheckFailed(f"it did not write {_TOKENS} tokens after each prompt", figures)
    if len({*"".join(x.text for x in results)}) == 1:
        raise CheckFailed("it wrote one token throughout, as logits of NaN would give", figures)
    if write() != results:
        raise CheckFailed("it wrote other tokens when it was run again", figures)
    return figures
