"""What a child process may be prepared with."""

import resource
import time


def be_late():
    time.sleep(3)


def limit_file_size():
    """Writes past 8 kB fail, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
