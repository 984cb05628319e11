"""Runs one generation step by step, for a page, for the terminal, or for both."""

import json
import time
from importlib import resources

from rich.console import Console
from rich.live import Live

from mdlm.core.writing import write_file
from mdlm.inference.decoding import Decoder
from mdlm.inference.prompts import Template
from mdlm.inference.trace.steps import Step, steps
from mdlm.inference.trace.terminal import draw


def watch(
    decoder: Decoder, template: Template, title: str, *, grid: bool, page: str | None, live: bool
) -> None:
    console, seen = Console(stderr=True, quiet=not live), []
    with Live(console=console, auto_refresh=False) as view:
        for number, step in enumerate(steps(decoder, template)):
            seen.append(step)
            if live:
                view.update(draw(step, number, grid), refresh=True)
                if console.is_terminal:  # A small model is too fast to watch.
                    time.sleep(min(0.3, 3 / (number + 1)))
    if page:
        write_file(page, render_page(seen, title, grid))


def render_page(seen: list[Step], title: str, grid: bool) -> str:
    """Returns a self-contained HTML page. Text is embedded as JSON with every `<` escaped."""
    data = json.dumps({"title": title, "grid": grid, "steps": seen}, separators=(",", ":"))
    folder = resources.files("mdlm.inference.trace")
    page = folder.joinpath("page.html").read_text(encoding="utf-8")
    for mark, name in [("CELLS_CSS", "cells.css"), ("CELLS_JS", "cells.js")]:
        page = page.replace(mark, folder.joinpath(name).read_text(encoding="utf-8"))
    return page.replace("TRACE_DATA", data.replace("<", "\\u003c"))
