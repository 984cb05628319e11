"""The benchmark case on how soon a command that has run before gives its first answer."""

import functools
import subprocess
import sys

from mdlm.eval.bench.setup import Setup
from mdlm.eval.bench.text import SMOLLM2
from mdlm.eval.bench.timing import Result, race, unchecked

_SAMPLE = "from mdlm.cli.sample import main; main()"
_FLAGS = {
    "tiny-sudoku": ["--checkpoint=tiny-sudoku", "--prompt=53..7...." + "." * 72],
    "smollm2": [f"--checkpoint={SMOLLM2}", "--prompt=The capital of France is", "--max_tokens=8"],
}


def start(setup: Setup) -> Result:
    """Times whole processes. The warm-up is the first start, unless the caches are already full."""

    def python(*arguments: str) -> None:
        subprocess.run([sys.executable, "-c", *arguments], check=True, capture_output=True)

    races, figures, baseline = [], {}, {"import jax": functools.partial(python, "import jax")}
    for name, flags in _FLAGS.items():
        ours = functools.partial(python, _SAMPLE, *flags)
        races.append(
            race(name, ours, baseline, unchecked, work=(1, "starts"), repeats=setup.repeats)
        )
        figures[f"{name}_over_import_jax"] = 1 / races[-1]["ratio"]
    return {"races": races, "figures": figures}
