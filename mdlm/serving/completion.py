"""One text that a client is waiting for."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from mdlm.inference.decoding import Decoder
from mdlm.inference.detokenizer import Detokenizer
from mdlm.inference.prompts import Template
from mdlm.inference.results import Generation
from mdlm.inference.trace.steps import Step
from mdlm.sampling.loop import Job
from mdlm.sampling.results import Result

Event = str | Step | Generation | Exception  # The last two end a completion.


@dataclasses.dataclass(eq=False)
class Completion:
    """Turns a row's tokens into events. It finds stop strings too, so they compile nothing."""

    decoder: Decoder
    template: Template
    job: Job  # A batch with this row alone.
    traced: bool = False
    emit: Callable[[Event], None] = dataclasses.field(init=False)  # Any thread may call it.
    cancelled: bool = False

    def __post_init__(self) -> None:
        prompt, stops = self.template.tokens[: self.template.context], map(str, self.decoder.stop)
        self._text = Detokenizer(self.decoder.tokenizer, prompt, [*stops])
        self._tokens = self._characters = 0  # How many have been read, and sent.

    @property
    def prompt_tokens(self) -> int:
        return len(self.template.tokens) - self.template.editable

    @property
    def stopped(self) -> bool:
        return self._text.stopped

    def add(self, tokens: Sequence[int]) -> None:
        """Emits the text of the tokens that have become final."""
        if self.template.continues and (piece := self._read(tokens)):
            self._characters += len(piece)
            self.emit(piece)

    def finish(self, result: Result, row: int) -> None:
        """Ends with the result in a batch's `row`, which may be unfinished if `stopped`."""
        decoded = result.decoded
        self._read(decoded.tokens[row][decoded.kept[row]].tolist()[self._tokens :])
        if self.stopped:
            kept = decoded.kept & (np.cumsum(decoded.kept, axis=1) <= self._tokens)
            result = result._replace(decoded=decoded._replace(kept=kept))
        self.end(self.decoder.read(self.template, result, row))

    def end(self, generation: Generation) -> None:
        if rest := generation.text[self._characters :]:
            self.emit(rest)
        self.emit(generation)

    def _read(self, tokens: Sequence[int]) -> str:
        piece = ""
        for token in tokens:
            if self.stopped:
                break
            piece += self._text.add([token])
            self._tokens += 1
        return piece
