"""Quality against passes."""

import io
import itertools
import textwrap
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure

from mdlm.eval.table import describe_task


@matplotlib.rc_context({"text.parse_math": False})  # A `$` in a user's name is a `$`.
def quality_plot(report: dict[str, Any]) -> bytes:
    """A PNG with a point and its interval for each sampler, and a line through each sweep."""
    figure = Figure(figsize=(9, 4.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    sweeps: dict[str, list[dict[str, Any]]] = {}
    for result in sorted(report["samplers"], key=lambda result: result["passes"]):
        sweeps.setdefault(result["series"], []).append(result)
    labels = list(dict.fromkeys(result["series"] for result in report["samplers"]))
    lines = []
    for label, marker in zip(labels, itertools.cycle("osD^vPX")):
        points = sweeps[label]
        passes, scores = ([point[field] for point in points] for field in ("passes", "score"))
        (line,) = axes.plot(passes, scores, marker=marker)
        low, high = zip(*(p["interval"] or [p["score"]] * 2 for p in points), strict=True)
        axes.vlines(passes, low, high, color=line.get_color(), alpha=0.4)
        lines.append(line)
    if any(result["passes"] for result in report["samplers"]):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_locator(ticker.LogLocator(base=2, subs=(1, 1.5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="passes per example", ylabel="score, with 95% interval")
    axes.set_title(describe_task(report))
    axes.grid(alpha=0.25)
    wrapped = [textwrap.fill(label.replace("@", " @"), 32) for label in labels]
    figure.legend(lines, wrapped, loc="outside right upper", fontsize="small", frameon=False)
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()
