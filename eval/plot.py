"""Plots quality against forward passes and against wall time."""

import io
import itertools
import textwrap
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mdlm.eval.table import describe_task

_LABELS = {
    "passes": "passes per example",
    "seconds": "seconds for all examples",
    "score": "score, with 95% interval",
    "entropy": "entropy of a sample's characters, in bits",
}


@matplotlib.rc_context({"text.parse_math": False})  # Keeps a `$` in a name literal.
def quality_plot(report: dict[str, Any]) -> bytes:
    """Returns a PNG with a point and interval for each sampler, and a line through each sweep."""
    results, judged = report["samplers"], report["task"]["judge"]
    panels = [("passes", "score"), ("seconds", "score"), *[("passes", "entropy")] * bool(judged)]
    figure = Figure(figsize=(3 + 4.2 * len(panels), 5), dpi=110, layout="constrained")
    series = list(dict.fromkeys(result["series"] for result in results))
    for axes, (x, y) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        lines = [
            _draw(axes, [result for result in results if result["series"] == name], x, y, marker)
            for name, marker in zip(series, itertools.cycle("osD^vPX"))
        ]
        costs = [result[x] for result in results]
        if 0 < 5 * min(costs) < max(costs):  # A narrower log axis would have almost no ticks.
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        label = "judge's log2-likelihood per byte" if judged and y == "score" else _LABELS[y]
        axes.set(xlabel=_LABELS[x], ylabel=label)
        axes.grid(alpha=0.25)
    figure.suptitle(describe_task(report), x=0.02, ha="left")
    wrapped = [textwrap.fill(name.replace("@", " @"), 40) for name in series]
    figure.legend(lines, wrapped, loc="outside right upper", fontsize="small", frameon=False)
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()


def _draw(axes: Axes, points: list[dict[str, Any]], x: str, y: str, marker: str) -> Line2D:
    xs = [point[x] for point in points]
    (line,) = axes.plot(xs, [point[y] for point in points], marker=marker)
    if y == "score":
        low, high = zip(*(point["interval"] or [point[y]] * 2 for point in points), strict=True)
        axes.vlines(xs, low, high, color=line.get_color(), alpha=0.4)
    return line
