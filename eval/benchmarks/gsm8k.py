"""GSM8K (Cobbe et al., arXiv 2110.14168): word problems whose answers are numbers."""

import re
from decimal import Decimal
from typing import Any

from mdlm.data.layouts import QUESTION
from mdlm.eval.benchmarks import Benchmark, Protocol

# A minus counts as a sign only if no number precedes it. Commas separate groups of three digits.
_NUMBER = r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"


def final_number(text: str) -> Decimal | None:
    """Returns the number after `####`, the first in the last `\\boxed{}`, or else the last one."""
    text = text.replace("{,}", ",").replace("\N{MINUS SIGN}", "-").replace("\\$", "$")
    hashes = re.search(rf"####\s*({_NUMBER})", text)  # Requiring a number skips Markdown headings.
    marked = hashes[1] if hashes else "".join(text.rsplit("\\boxed{", 1)[1:])
    found = re.findall(_NUMBER, marked)[:1] or re.findall(_NUMBER, text)[-1:]
    return Decimal(re.sub("[$,]", "", found[0])) if found else None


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
