"""Multi-step sums with worked solutions: `28+3-2+1=` gives `28+3=31,31-2=29,29+1=30`."""

import random

from mdlm.core.config import Require
from mdlm.data.splits import split_of
from mdlm.tasks import Task

STEPS = range(3, 7)
LENGTH = 64  # Long enough for the longest problem, its solution and EOS.


class Arithmetic(Task):
    alphabet = "0123456789+-=,"

    def pairs(self, count: int, split: str, seed: int) -> list[tuple[str, str]]:
        return random_problems(count, self.config.data.largest_term, split, seed)

    def check(self, require: Require) -> None:
        data = self.config.data
        require(1 <= data.largest_term <= 9, "data.largest_term", "1 to 9")
        require(data.length >= LENGTH, "data.length", f"{LENGTH} or more")
        super().check(require)


def random_problems(count: int, largest: int, split: str, seed: int) -> list[tuple[str, str]]:
    """Returns random problems. Steps add or subtract 1 to `largest`; totals have two digits."""
    rng = random.Random(f"{split} {seed}")
    terms = [n for n in range(-largest, largest + 1) if n]
    problems: list[tuple[str, str]] = []
    while len(problems) < count:
        total = rng.randint(10, 99)
        prompt, working = str(total), []
        for _ in range(rng.choice(STEPS)):
            term = rng.choice([n for n in terms if 10 <= total + n <= 99])
            prompt += f"{term:+}"
            working.append(f"{total}{term:+}={total + term}")
            total += term
        if split_of(prompt.encode()) == split:
            problems.append((f"{prompt}=", ",".join(working)))
    return problems
