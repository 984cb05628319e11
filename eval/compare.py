"""Compares training runs: the settings that differ, the best scores, and the curves."""

import io
import json
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from mdlm.checkpoints.metrics import SIGNS, best_line, best_metric, read_metrics
from mdlm.checkpoints.run_folder import FORMAT, Run
from mdlm.checkpoints.weights import saved_steps
from mdlm.core.config import flatten
from mdlm.core.errors import InputError
from mdlm.core.paths import location
from mdlm.eval.table import aligned


def compare_runs(paths: Sequence[str], metric: str | None) -> dict[str, Any]:
    """Returns the report, with the best run first."""
    runs = {path: Run.read(location(path)) for path in paths}
    lines = {path: read_metrics(run) for path, run in runs.items()}
    logged = [name for name in SIGNS if any(name in x for own in lines.values() for x in own)]
    if metric and metric not in logged:
        fix = f"choose from {', '.join(logged)}" if logged else "leave it out"
        raise InputError(f"--metric is {metric!r}, which no run has validated by; {fix}")
    own = {best_metric(run, lines[path]) for path, run in runs.items()} - {None}
    metric = metric or (own.pop() if len(own) == 1 else next(reversed(logged), None))
    configs = {path: flatten(run.config) for path, run in runs.items()}
    fields = sorted({field for config in configs.values() for field in config})
    differing = [x for x in fields if len({json.dumps(c.get(x)) for c in configs.values()}) > 1]
    results = []
    for path, run in runs.items():
        best = best_line(lines[path], metric) or {}
        results.append(
            {
                "path": path,
                "settings": {field: configs[path].get(field) for field in differing},
                "step": max((line["step"] for line in lines[path]), default=0),
                "best": best.get(str(metric)),
                "best_step": best.get("step"),
                "best_is_kept": best.get("step") in saved_steps(run),
                "data_sha256": run.data_fingerprint,
                "metrics": lines[path],
            }
        )
    sign = SIGNS.get(str(metric), 0)
    results.sort(key=lambda x: (x["best"] is None, -sign * (x["best"] or 0)))  # type: ignore[operator]
    return {"format": FORMAT, "metric": metric, "runs": results}


def comparison_table(report: dict[str, Any]) -> str:
    runs, metric = report["runs"], report["metric"]
    columns = {"run": [run["path"] for run in runs]}
    for field in runs[0]["settings"]:
        columns[field] = [f"{json.dumps(run['settings'][field]):.40}" for run in runs]
    columns["steps"] = [str(run["step"]) for run in runs]
    if metric:
        columns[f"best {metric}"] = ["" if x["best"] is None else f"{x['best']:.4g}" for x in runs]
        columns["at step"] = [
            f"{x['best_step']}{' (deleted)' * (not x['best_is_kept'])}" if x["best_step"] else ""
            for x in runs
        ]
    other_data = len({run["data_sha256"] for run in runs}) > 1
    return aligned(columns) + "\nThe runs were trained on different data." * other_data


@matplotlib.rc_context({"text.parse_math": False})  # Keeps a `$` in a name literal.
def curves_plot(report: dict[str, Any]) -> bytes:
    """Returns a PNG of the training loss and the validation metric, with each run's best marked."""
    names = ["loss", *filter(None, [report["metric"]])]
    figure = Figure(figsize=(3 + 4.2 * len(names), 5), dpi=110, layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        curves = []
        for run in report["runs"]:
            points = [line for line in run["metrics"] if name in line]
            steps, values = ([point[key] for point in points] for key in ("step", name))
            curves += axes.plot(steps, values, marker="." if len(points) < 30 else "")
            if name != "loss" and points:
                axes.plot(run["best_step"], run["best"], "*", ms=14, color=curves[-1].get_color())
        label = "training loss" if name == "loss" else f"{name.replace('_', ' ')} (★ is the best)"
        axes.set(xlabel="step", ylabel=label)
        axes.grid(alpha=0.25)
    labels = [run["path"] for run in report["runs"]]
    figure.legend(curves, labels, loc="outside right upper", fontsize="small", frameon=False)
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()
