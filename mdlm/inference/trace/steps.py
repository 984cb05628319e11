"""Converts the sampling loop's frames to the text and status of each position at each step."""

import codecs
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mdlm.data.tokenizers import Tokenizer
from mdlm.inference.decoding import Decoder
from mdlm.inference.prompts import Template
from mdlm.sampling.results import Frame

GIVEN, MASKED, NEW, DRAFTED, ANCHORED, BACK = (
    "given",
    "masked",
    "new",
    "drafted",
    "anchored",
    "back",
)


class Cell(NamedTuple):
    text: str  # A remasked position keeps its previous text.
    status: str
    confidence: float | None  # The latest for a mask. For a token, that at the time of writing.


class Step(NamedTuple):
    cells: list[Cell]
    passes: int


def steps(decoder: Decoder, template: Template) -> Iterator[Step]:
    """Yields the initial state, and then the state after every step."""
    tracer = Tracer(decoder.tokenizer, template)
    yield tracer.first
    yield from map(tracer.step, decoder.frames(template))


class Tracer:
    """Compares each frame of one row with the frame before it."""

    def __init__(self, tokenizer: Tokenizer, template: Template) -> None:
        self._tokenizer, self._context, self._tokens = (
            tokenizer,
            template.context,
            [*template.tokens],
        )
        visible = DRAFTED if template.draft else GIVEN
        statuses = (MASKED if token == tokenizer.mask_id else visible for token in self._tokens)
        self._cells = [Cell("", status, None) for status in statuses]
        self.first = Step(_with_texts(self._cells, self._tokens, tokenizer), 0)

    def step(self, frame: Frame) -> Step:
        (decoded, confidences, anchored), cells, tokens = frame, self._cells, self._tokens
        mask_id, shown = self._tokenizer.mask_id, list(tokens)
        for slot, index in enumerate(range(self._context, len(tokens))):
            token, before = int(decoded.tokens[0, slot]), cells[index]
            if before.status == GIVEN:
                continue
            known = not math.isnan(confidences[0, slot])
            confidence = round(float(confidences[0, slot]), 3) if known else None
            if not decoded.kept[0, slot]:  # After a stop.
                cells[index], shown[index] = Cell("", GIVEN, None), mask_id
            elif token == tokens[index] == mask_id:
                cells[index] = Cell("", MASKED, confidence)
            elif token == mask_id:
                cells[index] = before._replace(status=BACK)
            elif token != tokens[index]:
                cells[index], shown[index] = Cell("", NEW, confidence), token
            else:
                cells[index] = before._replace(status=ANCHORED if anchored[0, slot] else DRAFTED)
            tokens[index] = token
        return Step(_with_texts(cells, shown, self._tokenizer), int(decoded.passes[0]))


def _with_texts(cells: Sequence[Cell], tokens: Sequence[int], tokenizer: Tokenizer) -> list[Cell]:
    """Sets each cell's text. A character that spans several tokens is shown at the last one."""
    special = {tokenizer.mask_id: b""} | dict.fromkeys(tokenizer.stops, b"<eos>")
    pieces = (special[token] if token in special else tokenizer.piece(token) for token in tokens)
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
    return [cell._replace(text=decode(piece)) for cell, piece in zip(cells, pieces, strict=True)]
