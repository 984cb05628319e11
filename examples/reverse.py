"""The task of reversing a word: `--config.data.kind=examples/reverse.py:Reverse`."""

import dataclasses
import random

from mdlm.tasks import Task, split_of


@dataclasses.dataclass(frozen=True)
class Reverse(Task):
    letters: int = 5  # `--config.task.letters` sets it.

    alphabet = "abcdef="

    def pairs(self, count: int, split: str, seed: int) -> list[tuple[str, str]]:
        rng, pairs = random.Random(f"{split} {seed}"), list[tuple[str, str]]()
        while len(pairs) < count:
            word = "".join(rng.choices("abcdef", k=self.letters))
            if split_of(word.encode()) == split:  # So no test word is ever trained on.
                pairs.append((f"{word}=", word[::-1]))
        return pairs
