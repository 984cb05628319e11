"""Default sizes for padding and batching, and the number formats."""

DTYPES = ("auto", "float32", "bfloat16")
BUCKET = 32  # Lengths are padded to multiples of this, so that few programs are compiled.
USUAL_BATCH = 32  # The default batch size, used if it fits in memory.


def round_up(size: int, multiple: int = BUCKET) -> int:
    return size + -size % multiple


def round_up_geometrically(size: int, least: int = 1, factor: int = 2) -> int:
    """Returns the first of `least`, `least * factor`, ... that is `size` or more."""
    while least < size:
        least *= factor
    return least
