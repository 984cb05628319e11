"""Variable-length infilling (DreamOn, arXiv 2602.01326)."""

from typing import Any, ClassVar

from ..rule import Rule
from ..settings import setting


class Edit(Rule):
    """Fills the mask of lowest entropy on each step, or expands it into two, or deletes it.

    Masks expand and are deleted only in a free gap, which is a span whose length the model chooses.
    `gaps` labels each slot with the number of its free gap, from 1. The loop is in `editing.py`.
    """

    loop: ClassVar = "editing"
    unused: ClassVar = ("block_size", "cache")

    first_masks: int = setting(4, low=1)  # The masks that a free gap starts with.
    expansions: int = setting(64, low=0)  # The most expansions per row.
    sweep: bool = setting(True)  # A deletion also removes the gap's masks to its right.
    gaps: Any = setting(())

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"edit"})
