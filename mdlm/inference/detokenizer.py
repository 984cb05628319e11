"""Incremental detokenization for streaming."""

from collections.abc import Sequence

from mdlm.data.tokenizers import Tokenizer

_CONTEXT = 16  # Decoding sees this many earlier tokens, so its cost does not grow with the text.


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._before, self._pending, self._held = list(prompt[-_CONTEXT:]), list[int](), ""

    @property
    def stopped(self) -> bool:
        """Whether the tokens so far have completed a stop string."""
        return any(stop in self._held for stop in self._stops)

    def add(self, tokens: Sequence[int]) -> str:
        """Returns the new text, holding back a partial character or a possible stop string."""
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
