"""Runs seeded cases of a parser in a child process, with caps on each case's memory and CPU time.

    counts = fuzz(lambda rng: mutated(rng, "a,b", ",;"), parse, cases=200)

`MDLM_FUZZ_CASES` replaces every test's number of cases, and `MDLM_FUZZ_SEED` selects other cases.
That long form allows 5 s a case. Run it with `-o addopts=--import-mode=importlib`, which leaves out
the type checks.
The child is forked, so it needs no imports and may use closures, but it must not compute with JAX.
"""

import collections
import faulthandler
import multiprocessing
import os
import random
import resource
import signal
import time
import traceback
import warnings
from pathlib import Path

from mdlm.core.errors import InputError

MOST_BYTES = 2 * 2**30
# The quick form only stops runaways, since it runs under type checks on machines of any speed.
MOST_SECONDS = 5 if "MDLM_FUZZ_CASES" in os.environ else 60
_BLOCKED_SECONDS = 120  # Wall time, for a case that waits without using the CPU.


def fuzz(make, check, cases):
    """Calls `check(make(rng))` for each case, and counts the "accepted" and the "refused" ones.

    A case is refused if it raises a one-line `InputError`. Any other exception, a crash or a cap
    fails the test, which shows the case. `check` may also assert that its result is right.
    """
    cases, seed = int(os.getenv("MDLM_FUZZ_CASES", cases)), os.getenv("MDLM_FUZZ_SEED", "0")

    def case(index):
        return make(random.Random(f"{seed}/{index}"))

    results = []
    while len(results) < cases:  # A new child takes over after a case that kills one.
        results += _in_child(check, map(case, range(len(results), cases)))
    counts = collections.Counter(outcome for outcome, _ in results)
    failures = [
        f"case {index}: {case(index)!a:.600}\n{outcome}"
        for index, (outcome, _) in enumerate(results)
        if outcome not in ("accepted", "refused")
    ]
    assert not failures, f"{len(failures)} of {cases} cases failed:\n" + "\n".join(failures[:10])
    print(f"{dict(counts)}; the slowest case took {max(x for _, x in results):.2f} s of CPU time")
    return counts


def mutated(rng, text, pieces):
    """Returns `text` (str or bytes) with up to three spans deleted, repeated or replaced."""
    for _ in range(rng.randint(0, 3)):
        start = rng.randint(0, len(text))
        stop = start + rng.choice([0, 0, 1, 1, 2, 8])
        repeated = text[start:stop] * rng.choice([0, 2, 50])
        text = text[:start] + (rng.choice(pieces) if rng.random() < 0.7 else repeated) + text[stop:]
    return text


def _in_child(check, cases):
    """Returns the outcome and the CPU time of each case, up to the first that kills the child."""
    context, results = multiprocessing.get_context("fork"), []
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_run, args=(check, cases, writer))
    with warnings.catch_warnings(action="ignore"):  # JAX and Python warn of forking with threads.
        child.start()
    writer.close()
    try:
        while reader.poll(_BLOCKED_SECONDS):
            results.append(reader.recv())
        child.kill()
    except EOFError:
        pass
    child.join()
    if child.exitcode == -signal.SIGPROF:
        results.append((f"It took over {MOST_SECONDS} s of CPU time.", MOST_SECONDS))
    elif child.exitcode:
        results.append((f"The process ended with status {child.exitcode}.", 0))
    return results


def _run(check, cases, writer):
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if (sizes := Path("/proc/self/statm")).exists():  # The cap is on top of what is inherited.
        limit = int(sizes.read_text().split()[0]) * resource.getpagesize() + MOST_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process, even inside native code.
    for case in cases:
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        start = time.process_time()
        outcome = _outcome(check, case)
        signal.setitimer(signal.ITIMER_PROF, 0)
        writer.send((outcome, time.process_time() - start))


def _outcome(check, case):
    try:
        check(case)
    except InputError as error:
        cause = error
        while cause and not isinstance(cause, MemoryError):  # A refusal must not hide the cap.
            cause = cause.__context__
        return traceback.format_exc(-4)[-2000:] if cause or "\n" in str(error) else "refused"
    except BaseException:
        return traceback.format_exc(-4)[-2000:]
    return "accepted"
