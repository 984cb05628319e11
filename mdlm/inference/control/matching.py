"""Checks that templates can match a regex, and builds the sampling rule that enforces it."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool
from scipy import sparse

from mdlm.core.errors import InputError
from mdlm.data.tokenizers import Tokenizer
from mdlm.inference.control.automata import Pattern, byte_automaton, token_automaton
from mdlm.inference.prompts import Template
from mdlm.sampling.constraint import Span, Transitions


class Matcher:
    """Applies a regex to a generation's `text`: the continuation, or the whole filled text."""

    def __init__(
        self,
        pattern: Pattern,
        tokenizer: Tokenizer,
        stops: Sequence[int],
        banned: Bool[np.ndarray, " V"],
    ) -> None:
        self._pattern, self._tokenizer = pattern, tokenizer
        self._tokens = (moves, _), classes, spaced = token_automaton(
            pattern, tokenizer, tuple(stops)
        )

        def reach(free: Bool[np.ndarray, " V"]) -> Any:
            """Returns the adjacency matrix of the states under the tokens in `free`."""
            onward = moves[:, np.unique(classes[free])]
            pairs = np.nonzero(onward)[0], onward[onward > 0]
            return sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), (len(moves),) * 2)

        free = ~banned & (np.arange(tokenizer.size) != tokenizer.mask_id)
        self._reach = {False: reach(free), True: reach(free & spaced)}
        self._ahead = functools.lru_cache(maxsize=256)(self._viable)

    def fits(self, template: Template) -> bool:
        return bool(self._ahead(*self._span(template))[0, 1])

    def check(self, templates: Iterable[Template]) -> None:
        if (template := next((each for each in templates if not self.fits(each)), None)) is None:
            return
        if template.continues:
            raise InputError(
                f"nothing that the model can write in {template.editable} tokens matches the "
                "pattern; raise max_tokens, or check its characters and the banned tokens"
            )
        raise InputError(
            f"no filling of {template.prompt[:60]!r} matches the pattern, which is for the whole "
            "text; change it, the given text or the gaps' lengths"
        )

    def verify(self, text: str) -> None:
        """Checks the final text, which a user's rule or the tokenizer may have changed."""
        if not byte_automaton(self._pattern).matches(text.encode()):
            raise InputError(
                f"{text[:60]!r} does not match, though its tokens were made to; use a built-in "
                "sampler, and a byte-level tokenizer or a prompt"
            )

    @property
    def size(self) -> tuple[int, ...]:
        """The numbers of states and of token classes."""
        return self._tokens.automaton.moves.shape

    def transitions(self, size: Sequence[int]) -> Transitions:
        """Returns the automaton, padded to `size` with dead states and unused classes."""
        (moves, _), classes, spaced = self._tokens
        padding = [(0, wanted - own) for wanted, own in zip(size, self.size, strict=True)]
        return Transitions(np.pad(moves, padding), classes.astype(np.int32), spaced)

    def span(self, template: Template, slots: int, states: int) -> Span:
        start, (tokens, spaces) = template.context, self._span(template)
        lent, ahead = np.zeros(slots, bool), np.zeros((slots + 1, states), bool)
        lent[start : len(template.tokens)] = spaces
        ahead[start : start + len(tokens) + 1, : self.size[0]] = self._ahead(tokens, spaces)
        return Span(np.int32(start), ahead, lent)

    def _span(self, template: Template) -> tuple[tuple[int, ...], tuple[bool, ...]]:
        lent = template.lent(self._tokenizer)
        positions = range(template.context, len(template.tokens))
        return template.tokens[template.context :], tuple(i in lent for i in positions)

    def _viable(self, tokens: tuple[int, ...], lent: tuple[bool, ...]) -> Bool[np.ndarray, "n Q"]:
        """Returns the states that can still reach a match, before each token and at the end."""
        (moves, accepts), classes, _ = self._tokens
        viable = [accepts]
        for token, spaced in zip(tokens[::-1], lent[::-1], strict=True):
            masked, later = token == self._tokenizer.mask_id, viable[-1]
            viable.append(
                self._reach[spaced] @ later if masked else later[moves[:, classes[token]]]
            )
        return np.stack(viable[::-1])
