"""What a child process may be prepared with."""

import resource
import time


def be_late():
    time.sleep(3)


def limit_file_size():
    """Writes past 12 kB fail, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))
