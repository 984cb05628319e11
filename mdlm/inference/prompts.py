"""Converts prompts, texts with gaps, drafts and puzzles to a canvas of tokens, and back to text."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from mdlm.core.errors import InputError
from mdlm.core.sizes import BUCKET, round_up
from mdlm.data.tokenizers import Tokenizer
from mdlm.sampling import Canvas

LONGEST = 2**20  # The longest row under a sliding window. Beyond it, float32 RoPE is too coarse.
_USUAL_GAP = 16  # The default limit on the tokens in a free gap (`<mask:?>`).


class Template(NamedTuple):
    """One row to generate: fixed texts, with a gap to fill between each pair of neighbours."""

    prompt: str  # As the user wrote it.
    texts: tuple[str, ...]
    gaps: tuple[int, ...]
    tokens: tuple[int, ...]  # Gaps hold the mask id.
    context: int  # The number of leading tokens before the window that is decoded.
    continues: bool  # Whether the output is only the gap, up to a stop, or else the whole text.
    draft: bool = False  # Whether the row is one gap that starts out filled with tokens to revise.
    free: tuple[bool, ...] = ()  # Which gaps have a free length, if any. `gaps` has their limits.
    negative: tuple[int, ...] = ()  # The negative prompt, which replaces the context in guidance.

    @property
    def editable(self) -> int:
        return sum(self.gaps)

    def starts(self, mask_id: int) -> list[int]:
        """Returns the position at which each gap starts."""
        masks = [i for i, token in enumerate(self.tokens) if token == mask_id and i >= self.context]
        return [masks[first] for first in itertools.accumulate(self.gaps[:-1], initial=0) if masks]

    def lent(self, tokenizer: Tokenizer) -> set[int]:
        """Returns the gap starts whose token must also supply the space before the gap."""
        pairs = zip(self.starts(tokenizer.mask_id), self.texts, strict=False)
        return {at for at, text in pairs if not self.continues and _lends_space(text, tokenizer)}

    def unconditional(self, tokenizer: Tokenizer) -> list[int]:
        """Returns the tokens of guidance's unconditional pass, with -1 where unchanged."""
        kept = (tokenizer.mask_id, *tokenizer.roles.frame)
        hidden = [-1 if token in kept else tokenizer.mask_id for token in self.tokens]
        return [*self.negative, *hidden[len(self.negative) :]]

    def resized(self, gaps: Sequence[int], tokenizer: Tokenizer) -> "Template":
        """Returns the template with the given fixed gap lengths, which may be 0."""
        texts = [self.texts[0]]
        for gap, text in zip(gaps, self.texts[1:], strict=True):
            texts[-1:] = [texts[-1], text] if gap else [texts[-1] + text]
        return _with_gaps(self.prompt, texts, [*filter(None, gaps)], tokenizer, LONGEST)

    def completed(self, written: Sequence[int], mask_id: int) -> list[int]:
        source = iter(written)
        return [next(source) if token == mask_id else token for token in self.tokens]

    def render(self, written: Sequence[int], tokenizer: Tokenizer) -> str:
        """Returns the output text. Only `written` is decoded, and fixed text is copied."""
        if self.continues or self.draft:
            return tokenizer.decode(written, after=self.tokens[: self.context])
        whole, answer = self.completed(written, tokenizer.mask_id), self.texts[0]
        gaps = self.starts(tokenizer.mask_id), self.gaps, itertools.pairwise(self.texts)
        for start, gap, (before, text) in zip(*gaps, strict=True):
            fill = tokenizer.decode(whole[start : start + gap], after=whole[:start])
            answer += (fill.removeprefix(" ") if _lends_space(before, tokenizer) else fill) + text
        return answer


def _lends_space(text: str, tokenizer: Tokenizer) -> bool:
    """Returns whether a trailing space moves into the gap's first token, as seen in training."""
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
    """Builds a template of `ids` followed by `max_tokens` masks.

    If `max_tokens` is None, it uses `usual` masks extended to the end of a block, or all that fit.
    """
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
    """Parses gaps: `<mask>` is one token, `<mask:8>` is eight, and `<mask:?>` is any number."""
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


def middle_template(
    before: str, after: str, tokenizer: Tokenizer, length: int, max_gap: int | None
) -> Template:
    """Builds a template with one gap of any length between two literal texts."""
    parts = before + after, [before, after], [max_gap or _USUAL_GAP]
    return _with_gaps(*parts, tokenizer, length)._replace(free=(True,))


def draft_template(draft: str, tokenizer: Tokenizer, length: int) -> Template:
    if not draft:
        raise InputError("the draft is empty; give the text to revise")
    whole = _with_gaps(draft, [draft], [], tokenizer, length, suffix=())
    return _editable(whole._replace(context=len(tokenizer.roles.prefix)))


def puzzle_template(
    prompt: str, texts: Sequence[str], tokenizer: Tokenizer, length: int, draft: bool
) -> Template:
    """Builds a template with one blank between `texts`. In a `draft`, all tokens may change."""
    template = _with_gaps(prompt, texts, [1] * (len(texts) - 1), tokenizer, length)
    return _editable(template) if draft else template


def ids_template(ids: Sequence[int], tokenizer: Tokenizer, length: int, draft: bool) -> Template:
    """Builds a template of exactly these tokens, in which each run of masks is a gap."""
    if len(ids) > length:
        raise InputError(f"the prompt has {len(ids)} tokens; shorten it to the model's {length}")
    texts, gaps, start = [""], list[int](), 0
    for masked, group in itertools.groupby(ids, lambda token: token == tokenizer.mask_id):
        run = list(group)
        if masked:
            texts, gaps = [*texts, ""], [*gaps, len(run)]
        else:
            texts[-1] = tokenizer.decode(run, after=ids[:start])
        start += len(run)
    if not (gaps or draft):
        raise InputError(f"the prompt has no gap; put the mask id {tokenizer.mask_id} into it")
    prompt = tokenizer.decode(ids)
    template = Template(prompt, tuple(texts), tuple(gaps), tuple(ids), 0, continues=False)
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
    first, *rest = *shown, texts[-1]
    givens = [tokenizer.encode(first), *map(tokenizer.encode_continuation, rest)]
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
    """Returns, for each position of the window, the number of its free gap, or 0 for none."""
    numbers = np.zeros(shape, np.int32)
    for row, template in zip(numbers, templates, strict=False):
        gaps = zip(template.starts(mask_id), template.gaps, template.free, strict=False)
        for number, (start, gap, free) in enumerate(gaps, 1):
            row[start : start + gap] = number * free
    return numbers


def extents(templates: Sequence[Template]) -> tuple[int, int]:
    """Returns the slots that the templates need for their context, and for their window."""
    context = max(max(t.context, t.continues) for t in templates)
    return context, max(max(len(t.tokens) - t.context, 1) for t in templates)


def to_canvas(
    templates: Sequence[Template],
    rows: int,
    length: int,
    mask_id: int,
    multiples: Sequence[int] = (BUCKET, BUCKET),
) -> Canvas:
    """Pads templates to a batch whose windows start in one column. Spare rows cost no passes.

    The context and the window are padded to their `multiples`.
    """
    context, window = (min(x, length) for x in map(round_up, extents(templates), multiples))
    tokens = np.zeros((rows, context + window), np.int32)
    present = np.zeros(tokens.shape, bool)
    for row, template in enumerate(templates):
        start = context - template.context
        slots = slice(start, start + len(template.tokens))
        tokens[row, slots], present[row, slots] = template.tokens, True
    editable = (present & ((tokens == mask_id) | templates[0].draft))[:, context:]
    return Canvas(*map(jnp.asarray, (tokens, present, editable)))
