"""Draws one decoding step in a terminal."""

import math

from rich.text import Text

from mdlm.core.progress import escaped
from mdlm.inference.trace.steps import ANCHORED, BACK, DRAFTED, GIVEN, MASKED, NEW, Step

_STYLES = {
    GIVEN: "bold",
    MASKED: "dim",
    NEW: "black on yellow",
    DRAFTED: "yellow",
    ANCHORED: "cyan",
    BACK: "strike white on red",
}
_LABELS = {NEW: "just written", BACK: "taken back"}


def draw(step: Step, number: int, grid: bool) -> Text:
    side = math.isqrt(len(step.cells))
    box = math.isqrt(side)
    picture = Text(f"step {number}, {step.passes} passes\n\n")
    for count, cell in enumerate(step.cells, 1):
        picture.append("·" if cell.status == MASKED else escaped(cell.text), _STYLES[cell.status])
        if grid and count % side:
            picture.append("   " if count % box == 0 else " ")
        elif grid and count < len(step.cells):
            picture.append("\n\n" if count % (side * box) == 0 else "\n")
    legend = (Text(_LABELS.get(status, status), style) for status, style in _STYLES.items())
    return Text.assemble(picture, "\n\n", Text("  ").join(legend))
