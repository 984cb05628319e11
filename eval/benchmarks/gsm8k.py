"""GSM8K (Cobbe et al., arXiv 2110.14168): word problems whose answers are numbers."""

import re
from fractions import Fraction
from typing import Any

from mdlm.data.layouts import QUESTION
from mdlm.eval.benchmarks import Benchmark, Protocol
from mdlm.eval.benchmarks.answers import STATEMENT, conclusion, enclosed, without_reasoning
from mdlm.eval.benchmarks.numerals import NUMBER, plain, value

_NEXT_QUESTION = re.compile(r"^ ?(?:Question|Q):", re.MULTILINE)
_HEADING = re.compile(
    r"\bStep \d+:|^ ?#{2,6} ?(?:Step \d+|\d{1,2}(?:[.):](?= \**[^\W\d])|(?:\.\d)?(?= [A-Z].*\n)))",
    re.MULTILINE,
)
# "Answer:" may also introduce the whole solution, so it marks only a number and its unit.
_LABEL = r"(?i:answer)\"?:(?=[\s\"]*+-?[\d.,/]++(?: [a-z]+){0,2}[^\w\n]*+$)"
_JSON_KEY = r'(?i:answer)":(?=\s*+(?:-?\d|"-?[\d.,/]++"))'
_CLAUSE = r"(?:(?![.!?] |(?<!\d), |, (?!(?:or )?\d)| (?:because|since|so|but) ).){1,200}"
_MARKED = re.compile(
    rf"(?:(?<!#)####|{STATEMENT}|{_LABEL}|{_JSON_KEY}|(?i:final answer)\b)[\s:\"_`]*+"
    rf"(?i:about |approximately |[a-z] ?= ?|\\approx ?)?(?=-?\.?\d)(?=({_CLAUSE}))",
    re.MULTILINE,
)
_BOLD = re.compile(r"\*\*([^*\n:]+)\*\*(?!:)")
_ASIDE = re.compile(r"\([^()\n]*\)|\b(?:not|isn't|instead of|rather than) -?[\d.,/]+")
# What joins a number to the next one in an expression, a range, a list or a choice of answers.
_JOINED = re.compile(
    r"[\s,;{}()]*+(?:[-+*/x\u00d7\u00f7^]|\\times|\\cdot|\\div|\\pm|to|and)?[\s{}()]*+$"
    r"|.{0,30}\bor\b.{0,10}$"
)
_DOUBT = re.compile(r"\b(?:Wait|But wait|Actually|Oops)[,.!]")
_HEDGE = re.compile(r"\d[^\d\n]{0,12} or (?:maybe |\\boxed ?\{)?$")


def final_number(text: str) -> Fraction | None:
    """Returns the number that the text gives as its answer, or None if it gives none or several.

    That is the last one that is marked by `####`, `\\boxed{}`, `<answer>` or words such as "the
    answer is". Without a mark, it is the number that the text ends on.
    """
    parts = _NEXT_QUESTION.split(without_reasoning(text))
    styled = plain(conclusion(next((x for x in parts if re.search(r"\d", x)), parts[0])))
    text = _HEADING.sub("", re.sub(r"(?<!\d)\*\*|\*\*(?!\d)", "", styled))
    marked = [*enclosed(text), *((x.start(1), x[1]) for x in _MARKED.finditer(text))]
    if not marked:
        return _last_number(_HEADING.sub("", styled))
    start, answer = max(marked, key=lambda mark: mark[0])
    if _HEDGE.search(text, max(start - 40, 0), start):
        return None
    number, afterthought = _first_number(answer), "".join(_DOUBT.split(text[start:], 1)[1:])
    reworked = {*map(value, NUMBER.finditer(afterthought.replace("/", " over ")))}
    return _last_number(afterthought) if reworked and number not in reworked else number


def _first_number(answer: str) -> Fraction | None:
    """Returns the number that a marked answer begins with, or the result of its equation."""
    answer = re.sub(r"(?<=\w )\([^()]*\)(?! ?=)", "", answer)
    answer = re.sub(r"^- ", "-", re.split(r"=|≈|\\approx", answer)[-1].strip())
    first = NUMBER.search(answer)
    if first is None or re.search(r"[<>≤≥]|\\[lgn]eq?\b|\\frac|\bnot\b", answer[: first.start()]):
        return None
    second = NUMBER.search(answer, first.end())
    if second and _JOINED.match(answer, first.end(), second.start()):
        return None
    return value(first)


def _last_number(text: str) -> Fraction | None:
    """Returns the last number, or a bold one on its line that no equation follows."""
    text = rest if NUMBER.search(rest := _ASIDE.sub("", text)) else text.strip().strip("()")
    line = next((x for x in reversed(text.splitlines()) if NUMBER.search(x)), "")
    bold = [x for x in _BOLD.finditer(line) if NUMBER.search(x[1])]
    if bold and "=" not in line[bold[-1].end() :]:
        line = line[: bold[-1].end()]
    *_, last = None, *NUMBER.finditer(line)
    if last is None or re.search(r"(?:\bnot|n't) $", line[: last.start()]):
        return None
    return None if _HEDGE.search(line, max(last.start() - 40, 0), last.start()) else value(last)


def correct(text: str, example: dict[str, Any]) -> bool | None:
    number = final_number(text)
    return None if number is None else number == final_number(example["answer"])


def _read(fields: dict[str, Any], file: str) -> dict[str, Any]:
    if final_number(answer := str(fields["answer"])) is None:
        raise ValueError("the answer has no number")
    return {"question": fields["question"], "answer": answer, "solution": f" {answer}"}


BENCHMARK = Benchmark(
    source="hf:openai/gsm8k,config=main,split=test",
    shot_source="hf:openai/gsm8k,config=main,split=train",
    read=_read,
    template=QUESTION,
    stop=("Question:",),
    scorer=correct,
    protocols={
        "": Protocol(shots=5, max_tokens=256),
        "llada": Protocol(shots=5, max_tokens=1024),
        "dream": Protocol(shots=8, max_tokens=256, settings={"top_p": 0.95}),
        "less": Protocol(shots=8, max_tokens=256, settings={"block_size": 64}),
    },
)
