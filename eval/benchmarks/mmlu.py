"""MMLU (Hendrycks et al., arXiv 2009.03300): questions with four choices."""

import ast
from typing import Any

from mdlm.eval.benchmarks import Benchmark, Choices, Protocol
from mdlm.eval.benchmarks.letters import final_letter

LETTERS = "ABCD"
ANSWERS = tuple(f" {letter}" for letter in LETTERS)


def correct(text: str, example: dict[str, Any]) -> bool | None:
    letter = final_letter(text, {x: str(example[x]) for x in LETTERS if x in example})
    return None if letter is None else letter == example["answer"]


def _read(fields: dict[str, Any], file: str) -> dict[str, Any]:
    """Reads a question. In a CSV, `choices` is a Python list and the file name is the subject."""
    choices, answer = fields["choices"], str(fields["answer"]).strip()
    choices = ast.literal_eval(choices) if isinstance(choices, str) else choices
    letter = dict(zip(f"0123{LETTERS}", 2 * LETTERS, strict=True)).get(answer)
    if letter is None or len(choices) != len(LETTERS):
        raise ValueError("it needs four choices, and an answer from 0 to 3 or A to D")
    subject = fields.get("subject") or file.partition(".")[0].removeprefix("mmlu_")
    return {
        **dict(zip(LETTERS, choices, strict=True)),
        "question": fields["question"].strip(),
        "subject": subject.replace("_", " "),
        "answer": letter,
        "solution": f" {letter}",
    }


BENCHMARK = Benchmark(
    source="hf:cais/mmlu,config=all,split=test",
    shot_source="hf:cais/mmlu,config=all,split=dev",
    read=_read,
    preamble="The following are multiple choice questions (with answers) about {subject}.\n\n",
    template="{question}\nA. {A}\nB. {B}\nC. {C}\nD. {D}\nAnswer:",
    stop=("\n\n",),
    scorer=correct,
    protocols={
        "": Protocol(shots=5, max_tokens=8),
        "llada": Protocol(shots=5, max_tokens=1, choices=Choices(ANSWERS)),
        "dream": Protocol(
            shots=5, max_tokens=1, choices=Choices(ANSWERS, eos=True, max_length=2048)
        ),
        "less": Protocol(shots=5, max_tokens=256, settings={"block_size": 64}),
    },
)
