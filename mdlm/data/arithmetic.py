"""Sums of several steps, with their working: `23+7-4+9=` gives `23+7=30,30-4=26,26+9=35`."""

import random

from mdlm.data.splits import split_of

ALPHABET = "0123456789+-=,"
STEPS = range(3, 7)
LENGTH = 64  # Holds the longest problem, its working and EOS.


def random_problems(count: int, split: str, seed: int) -> list[tuple[str, str]]:
    """Prompts and responses. Each step adds or takes 1 to 9, and every total has two digits."""
    rng = random.Random(f"{split} {seed}")
    problems: list[tuple[str, str]] = []
    while len(problems) < count:
        total = rng.randint(10, 99)
        prompt, working = str(total), []
        for _ in range(rng.choice(STEPS)):
            term = rng.choice([n for n in range(-9, 10) if n and 10 <= total + n <= 99])
            prompt += f"{term:+}"
            working.append(f"{total}{term:+}={total + term}")
            total += term
        if split_of(prompt.encode()) == split:
            problems.append((f"{prompt}=", ",".join(working)))
    return problems
