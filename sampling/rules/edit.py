"""Gaps that grow and shrink (DreamOn, arXiv 2602.01326)."""

from typing import Any, ClassVar

from ..rule import Rule
from ..settings import setting


class Edit(Rule):
    """The mask of lowest entropy takes a token, or in a free gap becomes two, or goes.

    It has a loop of its own: see `editing.py`. `gaps` numbers the slots of each free gap from 1.
    """

    loop: ClassVar = "editing"
    unused: ClassVar = ("block_size", "cache")

    first_masks: int = setting(4, low=1)  # That a free gap starts with.
    expansions: int = setting(64, low=0)  # The most in a row.
    sweep: bool = setting(True)  # A deletion also removes the gap's masks to its right.
    gaps: Any = setting(())

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"edit"})
