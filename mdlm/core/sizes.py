"""Sizes that shapes are padded to."""

BUCKET = 32  # Lengths are padded to multiples of this, so that few programs are compiled.
USUAL_BATCH = 32  # Rows, unless the user says otherwise or they do not fit in memory.


def round_up(size: int, multiple: int = BUCKET) -> int:
    return size + -size % multiple
