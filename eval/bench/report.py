"""The benchmark's report as a table and as a plot."""

import io
from collections.abc import Iterator
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from mdlm.eval.bench.timing import Result


def bench_table(report: Result) -> str:
    table = Table("case", "side", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in ("a second", "seconds [range]", "warm-up", "ratio [range]", "of the limit"):
        table.add_column(title, justify="right")
    for name, race in _races(report):
        for side, x in race["sides"].items():
            ratio = side == race.get("baseline") and _ranged(race["ratio"], race["ratio_range"])
            table.add_row(
                f"{name}: {race['label']}" * (side == "mdlm"),
                side,
                f"{x['per_second']:,.1f} {race['unit']}",
                _ranged(x["median"], x["seconds"]),
                f"{x['warm_up_seconds']:.1f}",
                ratio or "",
                f"{race['limit']['share']:.0%}" if side == "mdlm" and "limit" in race else "",
            )
    text = io.StringIO()
    Console(file=text, width=200, markup=False, emoji=False).print(table if table.rows else "")
    notes = [f"{name}: {note}" for name, case in report["cases"].items() for note in _notes(case)]
    limits = {
        x["limit"]["name"]: x["limit"]["per_second"] for _, x in _races(report) if "limit" in x
    }
    notes += [f"{name}: {rate / 1e9:,.1f} billion a second" for name, rate in limits.items()]
    ratios = [f"{name} {ratio:.2f}" for name, ratio in report["ratios"].items()]
    notes += [f"ratios: {', '.join(ratios)}"] * bool(ratios)
    return "\n".join([_title(report), *map(str.rstrip, text.getvalue().splitlines()), *notes])


def _title(report: Result) -> str:
    peers = [case["peer"] for case in report["cases"].values() if "peer" in case]
    hosted = report["backend"] != "cpu" and any(peer["device"] == "cpu" for peer in peers)
    device = report.get("cpu", "cpu") if report["backend"] == "cpu" else report["device"]
    return (
        f"{device}, {report['precision']}, {report['cores']} core(s), "
        f"medians of {report['repeats']}"
        + "; the peers ran on the host's CPU, in float32" * hosted
        + "; without torch.compile" * (bool(peers) and not report["torch_compile"])
        + "; a peer's mode failed" * any(race.get("left_out") for _, race in _races(report))
    )


def _races(report: Result) -> list[tuple[str, Result]]:
    return [(name, x) for name, case in report["cases"].items() for x in case.get("races", ())]


def _ranged(value: float, values: list[float]) -> str:
    return f"{value:.3g} [{min(values):.3g}, {max(values):.3g}]"


def _notes(case: Result) -> Iterator[str]:
    yield from (f"{state}: {case[state]}" for state in ("skipped", "failed") if state in case)
    if figures := case.get("figures"):
        yield ", ".join(f"{name} {_figure(name, value)}" for name, value in figures.items())
    for race in case.get("races", ()):
        yield from (f"{side} left out: {why}" for side, why in race.get("left_out", {}).items())
        theirs = race["sides"].get(race.get("baseline"), {})
        if theirs.get("same_answers", 1) < 1:
            yield f"{race['label']}: {theirs['same_answers']:.1%} of the answers are the same"
        if "solved" in theirs:
            low, high = theirs["difference_interval"] or (-1, 1)
            yield (
                f"we solve {theirs['mdlm_solved']:.1%} and the baseline {theirs['solved']:.1%}; "
                f"95% interval of the difference [{low:+.1%}, {high:+.1%}]"
            )


def _figure(name: str, value: Any) -> str:
    if value is None:
        return "unknown"
    if "bytes" in name:
        return f"{value / 1e9:.2f} GB"
    return f"{value:.1%}" if name.endswith(("overhead", "wait", "mfu")) else f"{value:,.1f}"


def bench_plot(report: Result) -> bytes | None:
    """Returns a PNG with a bar for each speed ratio, and its range over the repeats."""
    races = [(name, race) for name, race in _races(report) if name in report["ratios"]]
    if not races:
        return None
    figure = Figure(figsize=(9, 1.4 + 0.55 * len(races)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for row, (_, race) in enumerate(races):
        ratio, (low, high) = race["ratio"], race["ratio_range"]
        axes.barh(row, ratio - 1, 0.6, left=1, color="C0" if ratio >= 1 else "C3")
        axes.hlines(row, low, high, color="black")
        place: Any = {"xytext": (5, 0), "textcoords": "offset points", "va": "center"}
        axes.annotate(f"{ratio:.2f}", (max(high, ratio, 1), row), **place)
    labels = [f"{name}: {race['label']}\nagainst {race['baseline']}" for name, race in races]
    axes.set_yticks(range(len(races)), labels, fontsize="small")
    ends = [1, *(end for _, race in races for end in race["ratio_range"])]
    axes.set(xscale="log", xlim=(min(ends) / 1.5, max(ends) * 1.5), ylim=(len(races) - 0.5, -0.5))
    axes.set_xlabel("our speed over the baseline's, with the range of the repeats")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.axvline(1, color="black", linewidth=0.8)
    figure.suptitle(_title(report), x=0.02, ha="left")
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()
