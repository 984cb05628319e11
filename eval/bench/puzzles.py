"""Benchmark cases on Sudoku, where answers can be checked and rows need different pass counts."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mdlm.data.files import Record
from mdlm.eval.bench.setup import PASSAGE, Setup, Skipped
from mdlm.eval.bench.timing import Disagreement, Result, race, same_rows
from mdlm.eval.intervals import student_interval
from mdlm.eval.tasks import TaskOptions, load_task
from mdlm.inference.generation import default_sampler, make_decoder, make_sampler
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.templates import make_templates
from mdlm.tasks import sudoku
from mdlm.tasks.sudoku import valid_sudoku

SUDOKU, ROWS = "tiny-sudoku", 32
_ONE_A_PASS = {"steps": 0, "order": "confidence", "temperature": 0.0}


def equal_quality(setup: Setup) -> Result:
    from mdlm.eval.bench import peers

    model = setup.model(SUDOKU)
    if model.auto is None:
        raise Skipped("it has no `auto` sampler; choose one with `python -m eval calibrate`")
    peer, records, tokenizer = peers.Peer.sampling(model), _puzzles(setup, model), model.tokenizer
    rows = [template.tokens for template in make_templates(model.description, records)]
    theirs = peers.solving(peer, rows, tokenizer.mask_id, ROWS, setup.compiled)
    plain = _answers(model, records, "confidence", **_ONE_A_PASS)

    def check(ours: list[str], grids: Sequence[Sequence[int]]) -> Result:
        texts = [tokenizer.decode(grid) for grid in grids]
        return same_rows(plain, texts, 0.9 * peer.exact) | _quality(records, ours, texts)

    ours, work = functools.partial(_answers, model, records, "auto"), (len(records), "puzzles")
    timed = race(model.auto["name"], ours, theirs, check, work=work, repeats=setup.repeats)
    return {"checkpoint": model.origin, "peer": peer.about, "races": [timed]}


def less(setup: Setup) -> Result:
    model = setup.model(SUDOKU)
    records = _puzzles(setup, model)
    answers = functools.partial(_answers, model, records)
    plain = {"one token a pass": functools.partial(answers, "confidence", **_ONE_A_PASS)}
    ours, check = functools.partial(answers, "less"), functools.partial(_quality, records)
    timed = race("less", ours, plain, check, work=(len(records), "puzzles"), repeats=setup.repeats)
    return {"checkpoint": model.origin, "races": [timed]}


def refill(setup: Setup) -> Result:
    model = setup.model(SUDOKU)
    templates = make_templates(model.description, setup.records or _mixed(model, setup.queue))

    def answers(refills: bool) -> list[str]:
        decoder = make_decoder(model, make_sampler(model, None, {}), (), 0)
        decoder = dataclasses.replace(decoder, refill=refills)
        return [each.text for each in decoder.generations(templates, ROWS)]

    ours, static = (functools.partial(answers, refills) for refills in (True, False))
    check, work = functools.partial(same_rows, least=1.0), (len(templates), "prompts")
    label, sides = default_sampler(model), {"static batches": static}
    timed = race(label, ours, sides, check, work=work, repeats=setup.repeats)
    return {"checkpoint": model.origin, "races": [timed]}


def _puzzles(setup: Setup, model: LanguageModel) -> Sequence[Record]:
    """Returns the user's puzzles, or else test puzzles, which calibration has not seen."""
    options = TaskOptions(task="sudoku", limit=setup.puzzles)
    return setup.records or load_task(model, options).records


def _mixed(model: LanguageModel, count: int) -> list[Record]:
    """Returns puzzles with 1/4 to 2/3 of their cells blank at random, or words for a text model."""
    if not model.description.task.fills_blanks:
        return [Record(word, {}, "a built-in prompt") for word in PASSAGE.split()[:count]]
    cells = model.config.data.length
    blanks = np.random.default_rng(0).integers(cells // 4, 2 * cells // 3, count, endpoint=True)
    grids = sudoku.random_grids(count, cells, "test", 0)
    return [
        Record(sudoku.puzzle_text(grid, sudoku.random_blanks(1, cells, n, i)[0]), {}, "a puzzle")
        for i, (grid, n) in enumerate(zip(grids, blanks.tolist(), strict=True))
    ]


def _answers(
    model: LanguageModel, records: Sequence[Record], sampler: str, **settings: Any
) -> list[str]:
    prompts = [record.prompt for record in records]
    return [each.text for each in model.generate(prompts, sampler, batch_size=ROWS, **settings)]


def _quality(records: Sequence[Record], ours: Sequence[str], theirs: Sequence[str]) -> Result:
    us, them = (
        np.array([valid_sudoku(t, {"prompt": r.prompt}) for t, r in zip(x, records, strict=True)])
        for x in (ours, theirs)
    )
    interval = student_interval(us.astype(float) - them)
    if interval and interval[1] < 0:
        raise Disagreement(f"we solve {us.mean():.1%}, and the baseline more: {them.mean():.1%}")
    return {"solved": them.mean(), "mdlm_solved": us.mean(), "difference_interval": interval}
