"""Prompt lookup decoding (github.com/apoorvumang/prompt-lookup-decoding)."""

from ..settings import setting
from .ar import Ar


class Lookup(Ar):
    """Generates the same tokens as `ar`, with drafts that are copied from earlier in the row.

    It needs no training, so it is the control that a trained drafter has to beat.
    """

    draft_length: int = setting(7, low=1, high=64, static=True)
