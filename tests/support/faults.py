"""What a child process may be prepared with."""

import resource
import signal
import time


def be_late():
    time.sleep(3)


def limit_file_size():
    """Writes past 12 kB fail, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))


def signal_within_a_draft(argv):
    """A command that exports to `argv[0]`, and gets the signal `argv[1]` after the weights."""
    from mdlm.checkpoints.convert import exporting
    from mdlm.cli.export import main

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    exporting.write_tokenizer = lambda *_: signal.raise_signal(int(argv[1]))
    main(["--checkpoint=tiny-sudoku", f"--output={argv[0]}"])
