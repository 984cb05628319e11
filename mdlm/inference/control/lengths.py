"""Searches for the lengths of free gaps (`<mask:?>`) when the model cannot insert or delete."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mdlm.core.errors import InputError
from mdlm.core.sizes import round_up
from mdlm.data.rows import Batch
from mdlm.inference.prompts import Template
from mdlm.inference.results import Generation
from mdlm.model.logits import Logits
from mdlm.objectives.block import clean_pass
from mdlm.objectives.parts import cross_entropy
from mdlm.parallel.placement import fitting_rows, gathered, mesh_of, spread
from mdlm.sampling.denoiser import Denoiser, abilities, noise

if TYPE_CHECKING:
    from mdlm.inference.decoding import Decoder

_GROUPS = 8  # The number of forward passes that score one text.
_FIRST_LENGTH = 4  # The initial length of a gap that has not been searched yet.
_MOST_STARTS = 5000  # The most initial lengths to test against a regex. It covers three gaps.

Lengths = tuple[int, ...]


class Search:
    """Fills a template at many gap lengths, and keeps the text of highest pseudo-likelihood."""

    def __init__(self, decoder: "Decoder", template: Template, batch_size: int) -> None:
        if noise(decoder.denoiser) != "mask":
            raise InputError("only a masked model can judge a gap's length; give it, as <mask:8>")
        self._decoder, self._template = decoder, template
        self._rows = min(batch_size, 1 + max(template.gaps))
        self._generations: dict[Lengths, Generation] = {}
        self._nats: dict[Lengths, float] = {}
        self._scored_positions, self.compile_seconds = 0, 0.0

    def best(self) -> Generation:
        """Returns the best generation, with the total cost of all attempts.

        It varies one gap at a time. If there are several, it visits each twice.
        """
        template, free = self._template, np.flatnonzero(self._template.free)
        best = self._start()
        for gap in [*free] * min(len(free), 2):
            # A gap may be empty only if text follows it, since only that text can penalize it.
            least = 0 if template.texts[gap + 1] else 1
            sizes = range(least, template.gaps[gap] + 1)
            self._attempt([(*best[:gap], size, *best[gap + 1 :]) for size in sizes])
            best = min(self._nats, key=self._nats.__getitem__, default=best)
        if not self._nats:
            raise InputError(
                f"no length of a gap in {template.prompt[:60]!r} lets it match the pattern, which "
                "is for the whole text; change that, or raise max_gap"
            )
        tried, each = (
            self._generations.values(),
            _GROUPS + ("blocks" in abilities(self._decoder.denoiser)),
        )
        return dataclasses.replace(
            self._generations[best],
            passes=sum(x.passes + each for x in tried),
            positions=sum(x.positions for x in tried) + each * self._scored_positions,
        )

    def _start(self) -> Lengths:
        """Returns initial lengths near `_FIRST_LENGTH` that let the regex, if any, match."""
        template, matcher = self._template, self._decoder.steering(False).matcher()
        sizes = (
            sorted(range(most + 1), key=lambda n: abs(n - _FIRST_LENGTH)) if free else [most]
            for most, free in zip(template.gaps, template.free, strict=True)
        )
        options = list(itertools.islice(itertools.product(*sizes), _MOST_STARTS if matcher else 1))
        tokenizer = self._decoder.tokenizer
        fitting = (x for x in options if matcher and matcher.fits(template.resized(x, tokenizer)))
        return next(fitting, options[0])

    def _attempt(self, options: Sequence[Lengths]) -> None:
        decoder, matcher = self._decoder, self._decoder.steering(False).matcher()
        new = (gaps for gaps in options if gaps not in self._nats)
        sized = {gaps: self._template.resized(gaps, decoder.tokenizer) for gaps in new}
        sized = {gaps: x for gaps, x in sized.items() if not matcher or matcher.fits(x)}
        if not sized:
            return
        names, texts = iter(sized), []
        for batch, result, _, compiling in decoder.decoded([*sized.values()], self._rows):
            self.compile_seconds += compiling
            for row, fixed in enumerate(batch):
                self._generations[next(names)] = decoder.read(fixed, result, row)
                written = result.decoded.tokens[row][result.decoded.kept[row]].tolist()
                texts.append(fixed.completed(written, decoder.tokenizer.mask_id))
        self._scored_positions += sum(map(len, texts))
        _, multiple = decoder.multiples([*sized.values()], self._rows)
        nats = pseudo_nats(decoder.denoiser, texts, self._rows, multiple)
        self._nats.update(zip(sized, nats, strict=True))


def pseudo_nats(
    denoiser: Denoiser, texts: Sequence[Sequence[int]], rows: int, multiple: int
) -> list[float]:
    """Returns each text's negative pseudo-log-likelihood.

    This is the sum of its tokens' -ln p, where each pass masks every `_GROUPS`-th token.
    """
    mesh = mesh_of(denoiser)
    rows, width = fitting_rows(rows, mesh), round_up(max(map(len, texts)) or 1, multiple)
    tokens = np.full((round_up(len(texts), rows), width), -1)
    for row, text in zip(tokens, texts, strict=False):
        row[: len(text)] = text
    parts = np.split(tokens, len(tokens) // rows)
    nats = gathered([_pseudo_nats(denoiser, spread(Batch.of(part), mesh)) for part in parts])
    return np.concatenate(nats)[: len(texts)].tolist()


@jax.jit
def _pseudo_nats(denoiser: Denoiser, batch: Batch) -> Float[Array, " B"]:
    model, width = clean_pass(denoiser, batch).denoiser, batch.tokens.shape[1]

    def group(number: Array) -> Float[Array, " B"]:
        hidden = batch.present & (jnp.arange(width) % _GROUPS == number)[None]
        logits = Logits.of(model, batch.query(jnp.where(hidden, model.mask_id, batch.tokens)))
        nats = logits.map(functools.partial(cross_entropy, mask_id=model.mask_id), batch.tokens)
        return nats.sum(axis=1, where=hidden)

    return jax.lax.map(group, jnp.arange(_GROUPS)).sum(axis=0)
