"""Formats reports as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from mdlm.core.progress import escaped


def score_table(report: dict[str, Any]) -> str:
    return f"{describe_task(report)}\n{_table(report['samplers'])}"


def calibration_tables(report: dict[str, Any]) -> str:
    search, confirmation = report["search"], report["confirmation"]
    agreement = report["quality"] != "score"
    lines = [
        describe_task(report),
        *["The task has no scorer: the score is agreement with the reference's text."] * agreement,
        f"\nSearch, on {search[0]['n']} examples:\n{_table(search)}",
        f"\nConfirmation, on {confirmation[0]['n']} others:\n{_table(confirmation)}",
        f"\n--config=auto is now {report['chosen']['name']}",
    ]
    return "\n".join(lines)


def _table(results: Sequence[dict[str, Any]]) -> str:
    shares = all(0 <= result["score"] <= 1 for result in results)
    number = "{:.1%}" if shares else "{:.3f}"
    signed = number.replace(":", ":+")

    def with_interval(style: str, value: float, interval: Sequence[float] | None) -> str:
        ends = f" [{', '.join(map(style.format, interval))}]" if interval else ""
        return (style.format(value) + ends.replace("%", "")).strip()

    columns = {
        "sampler": [r["name"] + " (approximate)" * r["approximate"] for r in results],
        "score [95%]": [with_interval(number, r["score"], r["interval"]) for r in results],
        "against the first": [
            with_interval(signed, r["difference"], r["difference_interval"])
            if r["reference"]
            else ""
            for r in results
        ],
        "passes": [f"{r['passes']:.1f}" for r in results],
        "positions": [f"{r['positions']:.0f}" for r in results],
        "seconds": [f"{r['seconds']:.2f}" for r in results],
        "tokens/s": [f"{r['tokens_per_second']:.0f}" for r in results],
        "compile": [f"{r['compile_seconds']:.1f}" for r in results],
    }
    if any("baseline" in r for r in results):
        stored = [r.get("baseline", "") for r in results]
        columns["against the baseline"] = [
            x and f"{signed.format(x['difference'])}: {x['worse']} worse, {x['better']} better"
            for x in stored
        ]
    for k in results[0].get("pass_at", ()):
        columns[f"pass@{k}"] = [f"{r['pass_at'][k]:.1%}" if "pass_at" in r else "" for r in results]
    extras = dict.fromkeys(["perplexity", "entropy", "token_entropy"], "{:.2f}")
    extras |= {"repeated_4grams": "{:.1%}", "fixed": "{}", "broken": "{}"}
    for extra, style in extras.items():
        if extra in results[0]:
            columns[extra] = [style.format(result[extra]) for result in results]
    for count in ("unparsed", "capped"):
        if any(result[count] for result in results):
            columns[count] = [str(result[count]) for result in results]
    return aligned(columns)


def aligned(columns: Mapping[str, Sequence[str]]) -> str:
    """Returns a table whose first column is aligned to the left, and the others to the right."""
    padded = []
    for index, (heading, column) in enumerate(columns.items()):
        title, *cells = map(escaped, [heading, *column])
        width, justify = max(map(len, [title, *cells])), str.rjust if index else str.ljust
        padded.append([justify(cell, width) for cell in (title, "-" * width, *cells)])
    return "\n".join(map("  ".join, zip(*padded, strict=True)))


def describe_task(report: dict[str, Any]) -> str:
    task = report["task"]
    details = [
        f"{task['n']} {task['split']} examples" if "split" in task else f"{task['n']} examples",
        "shots" in task and f"{task['shots']} shots",
        task["num_samples"] > 1 and f"{task['num_samples']} samples of each",
        "blanks" in task and f"{task['blanks']} blanks",
        "wrong" in task and "{} to {} wrong cells".format(*task["wrong"]),
        task["judge"]
        and f"scored by log2-likelihood, or its bound, per byte under {task['judge']}",
    ]
    return f"{task['name']}: {', '.join(detail for detail in details if detail)}"


def likelihood_lines(report: dict[str, Any]) -> str:
    lines = [f"{report['data']['name']} ({report['data']['split']}): {report['tokens']:,} tokens"]
    for part in filter(None, [report, report.get("next_token")]):
        label, relation = ("next token, exact", "=") if part["exact"] else ("bound", "<=")
        for unit in ("token", "byte"):
            bits, error = part[f"bits_per_{unit}"], part[f"bits_per_{unit}_standard_error"]
            lines.append(f"{label}: {bits:.3f} bits per {unit} (standard error {error:.3f})")
        if "bits_without_fill" in part:
            lines.append(f"without the EOS padding: {part['bits_without_fill']:.3f} bits per token")
        lines.append(f"perplexity {relation} {part['perplexity_bound']:.2f}")
    return "\n".join(lines)
