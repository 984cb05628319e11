"""From prompts, infill templates, drafts and puzzles to a canvas, and back to text."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from mdlm.core.errors import InputError
from mdlm.core.sizes import round_up
from mdlm.data.tokenizers import Tokenizer
from mdlm.sampling import Canvas

LONGEST = 2**20  # Of a row under a sliding window. Beyond it, float32 rotations are too coarse.
_USUAL_GAP = 16  # The most tokens in a free gap, by default.


class Template(NamedTuple):
    """One row to generate: given texts, with a gap between each two."""

    prompt: str  # As the user wrote it.
    texts: tuple[str, ...]
    gaps: tuple[int, ...]
    tokens: tuple[int, ...]  # The mask id in the gaps.
    context: int  # Leading tokens that lie before the window.
    continues: bool  # The answer is the one gap, up to a stop, and not the whole.
    draft: bool = False  # The whole row is one gap, which starts with tokens in it.
    free: tuple[bool, ...] = ()  # If any gap is of free length, which are. `gaps` has their most.
    negative: tuple[int, ...] = ()  # What guidance sees in place of the context.

    @property
    def editable(self) -> int:
        return sum(self.gaps)

    def starts(self, mask_id: int) -> list[int]:
        """The position of each gap."""
        masks = [i for i, token in enumerate(self.tokens) if token == mask_id and i >= self.context]
        return [masks[first] for first in itertools.accumulate(self.gaps[:-1], initial=0) if masks]

    def lent(self, tokenizer: Tokenizer) -> set[int]:
        """The positions whose token stands for a given space too."""
        pairs = zip(self.starts(tokenizer.mask_id), self.texts, strict=False)
        return {at for at, text in pairs if not self.continues and _lends_space(text, tokenizer)}

    def unconditional(self, tokenizer: Tokenizer) -> list[int]:
        """What guidance shows in place of each token, or -1 for the same."""
        kept = (tokenizer.mask_id, *tokenizer.roles.frame)
        hidden = [-1 if token in kept else tokenizer.mask_id for token in self.tokens]
        return [*self.negative, *hidden[len(self.negative) :]]

    def resized(self, gaps: Sequence[int], tokenizer: Tokenizer) -> "Template":
        """With gaps of fixed lengths, which may be 0."""
        texts = [self.texts[0]]
        for gap, text in zip(gaps, self.texts[1:], strict=True):
            texts[-1:] = [texts[-1], text] if gap else [texts[-1] + text]
        return _with_gaps(self.prompt, texts, [*filter(None, gaps)], tokenizer, LONGEST)

    def completed(self, written: Sequence[int], mask_id: int) -> list[int]:
        source = iter(written)
        return [next(source) if token == mask_id else token for token in self.tokens]

    def render(self, written: Sequence[int], tokenizer: Tokenizer) -> str:
        """The answer, from the tokens `written` into the gaps. Given text is not decoded."""
        if self.continues or self.draft:
            return tokenizer.decode(written, after=self.tokens[: self.context])
        whole, answer = self.completed(written, tokenizer.mask_id), self.texts[0]
        gaps = self.starts(tokenizer.mask_id), self.gaps, itertools.pairwise(self.texts)
        for start, gap, (before, text) in zip(*gaps, strict=True):
            fill = tokenizer.decode(whole[start : start + gap], after=whole[:start])
            answer += (fill.removeprefix(" ") if _lends_space(before, tokenizer) else fill) + text
        return answer


def _lends_space(text: str, tokenizer: Tokenizer) -> bool:
    """The space before a gap is left to its first token, which is where a model has seen it."""
    return tokenizer.spaces_lead and text.endswith(" ")


def continuation_template(
    prompt: str,
    ids: Sequence[int],
    mask_id: int,
    length: int,
    max_tokens: int | None,
    usual: int,
    block_size: int,
) -> Template:
    """`ids`, then `max_tokens` masks. None is `usual` to a block's end, or what fits."""
    room = length - len(ids)
    if room < 1:
        raise InputError(
            f"the prompt is too long: {len(ids)} tokens, and the model's length is {length}; "
            "shorten it, or train with a larger data.length"
        )
    if max_tokens is not None and max_tokens > room:
        raise InputError(
            f"a prompt of {len(ids)} tokens and max_tokens={max_tokens} are too long for the "
            f"model's length of {length}; shorten the prompt, or lower max_tokens to {room}"
        )
    gap = max_tokens or min(round_up(len(ids) + usual, block_size or 1) - len(ids), room)
    tokens = (*ids, *[mask_id] * gap)
    return Template(prompt, (prompt, ""), (gap,), tokens, len(ids), continues=True)


def infill_template(
    template: str, tokenizer: Tokenizer, length: int, max_gap: int | None = None
) -> Template:
    """`<mask>` is a gap of one token, `<mask:8>` one of eight, and `<mask:?>` one of any length."""
    parts = re.split(r"<mask(:[^<>]*)?>", template)
    texts, sizes = parts[::2], parts[1::2]
    if not sizes:
        raise InputError("the text to infill has no gap; mark one with <mask> or <mask:8>")
    for size in sizes:
        if size and not re.fullmatch(r":(0*[1-9][0-9]{0,8}|\?)", size):
            raise InputError(f"<mask{size}> is no gap; give its length in tokens, as in <mask:8>")
    gaps = [(max_gap or 1) if size == ":?" else int(size[1:]) if size else 1 for size in sizes]
    least, free = (
        _with_gaps(template, texts, gaps, tokenizer, length),
        tuple(s == ":?" for s in sizes),
    )
    if not any(free):
        return least
    most = max_gap or min(_USUAL_GAP, 1 + (length - len(least.tokens)) // sum(free))
    gaps = [most if is_free else gap for gap, is_free in zip(gaps, free, strict=True)]
    return _with_gaps(template, texts, gaps, tokenizer, length)._replace(free=free)


def draft_template(draft: str, tokenizer: Tokenizer, length: int) -> Template:
    if not draft:
        raise InputError("the draft is empty; give the text to revise")
    whole = _with_gaps(draft, [draft], [], tokenizer, length, suffix=())
    return _editable(whole._replace(context=len(tokenizer.roles.prefix)))


def puzzle_template(
    prompt: str, texts: Sequence[str], tokenizer: Tokenizer, length: int, draft: bool
) -> Template:
    """A blank of one token between each two `texts`. In a `draft`, those may change too."""
    template = _with_gaps(prompt, texts, [1] * (len(texts) - 1), tokenizer, length)
    return _editable(template) if draft else template


def _editable(template: Template) -> Template:
    return template._replace(
        texts=("", ""), gaps=(len(template.tokens) - template.context,), draft=True
    )


def _with_gaps(
    prompt: str,
    texts: Sequence[str],
    gaps: Sequence[int],
    tokenizer: Tokenizer,
    length: int,
    suffix: tuple[int, ...] | None = None,
) -> Template:
    shown = [text[:-1] if _lends_space(text, tokenizer) else text for text in texts[:-1]]
    givens = [tokenizer.encode(text).tolist() for text in (*shown, texts[-1])]
    givens[0][:0] = tokenizer.roles.prefix
    givens[-1] += tokenizer.roles.suffix if suffix is None else suffix
    if (size := sum(map(len, givens)) + sum(gaps)) > length:
        raise InputError(
            f"the text is too long: {size} tokens, and the model's length is {length}; shorten it"
        )
    tokens = givens[0]
    for gap, ids in zip(gaps, givens[1:], strict=True):
        tokens += [tokenizer.mask_id] * gap + ids
    return Template(prompt, tuple(texts), tuple(gaps), tuple(tokens), 0, continues=False)


def free_gaps(
    templates: Sequence[Template], shape: tuple[int, ...], mask_id: int
) -> Int[np.ndarray, "B W"]:
    """Over a canvas's window: the number of a slot's free gap, or 0."""
    numbers = np.zeros(shape, np.int32)
    for row, template in zip(numbers, templates, strict=False):
        gaps = zip(template.starts(mask_id), template.gaps, template.free, strict=False)
        for number, (start, gap, free) in enumerate(gaps, 1):
            row[start : start + gap] = number * free
    return numbers


def to_canvas(templates: Sequence[Template], rows: int, length: int, mask_id: int) -> Canvas:
    """Contexts end, and windows begin, in the same slot. Spare rows are empty and cost nothing."""

    def bucket(size: int) -> int:
        return min(round_up(size), length)

    context = bucket(max(max(t.context, t.continues) for t in templates))
    window = bucket(max(max(len(t.tokens) - t.context, 1) for t in templates))
    tokens = np.zeros((rows, context + window), np.int32)
    present = np.zeros(tokens.shape, bool)
    for row, template in enumerate(templates):
        start = context - template.context
        slots = slice(start, start + len(template.tokens))
        tokens[row, slots], present[row, slots] = template.tokens, True
    editable = (present & ((tokens == mask_id) | templates[0].draft))[:, context:]
    return Canvas(*map(jnp.asarray, (tokens, present, editable)))
