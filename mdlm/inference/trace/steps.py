"""Converts the sampling loop's frames to the text and status of each position at each step."""

import codecs
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mdlm.data.tokenizers import Tokenizer
from mdlm.inference.decoding import Decoder
from mdlm.inference.prompts import Template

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
    mask_id, visible = decoder.tokenizer.mask_id, DRAFTED if template.draft else GIVEN
    tokens = list(template.tokens)
    cells = [Cell("", MASKED if token == mask_id else visible, None) for token in tokens]
    yield Step(_with_texts(cells, tokens, decoder.tokenizer), 0)
    for decoded, confidences, anchored in decoder.frames(template):
        shown = list(tokens)
        for slot, index in enumerate(range(template.context, len(tokens))):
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
        yield Step(_with_texts(cells, shown, decoder.tokenizer), int(decoded.passes[0]))


def _with_texts(cells: Sequence[Cell], tokens: Sequence[int], tokenizer: Tokenizer) -> list[Cell]:
    """Sets each cell's text. A character that spans several tokens is shown at the last one."""
    special = {tokenizer.mask_id: b""} | dict.fromkeys(tokenizer.stops, b"<eos>")
    pieces = (special[token] if token in special else tokenizer.piece(token) for token in tokens)
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
    return [cell._replace(text=decode(piece)) for cell, piece in zip(cells, pieces, strict=True)]
