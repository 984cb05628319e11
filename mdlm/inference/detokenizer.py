"""Text that arrives as tokens, given out once nothing that follows can change it."""

from collections.abc import Sequence

from mdlm.data.tokenizers import Tokenizer

_CONTEXT = 16  # Earlier tokens that decoding sees, so that its cost does not grow with the text.


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._before, self._pending, self._held = list(prompt[-_CONTEXT:]), list[int](), ""

    def add(self, tokens: Sequence[int]) -> str:
        """Holds back an unfinished character, and an end that is or may become a stop string."""
        self._pending += tokens
        text = self._tokenizer.decode(self._pending, after=self._before)
        if text.endswith("\ufffd"):
            return ""
        self._before, self._pending = [*self._before, *self._pending][-_CONTEXT:], []
        text = self._held + text
        starts = (
            i
            for i in range(len(text))
            if any(text.startswith(stop, i) or stop.startswith(text[i:]) for stop in self._stops)
        )
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
