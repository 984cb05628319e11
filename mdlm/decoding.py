"""Runs templates through the sampling loop, and reads the results back as text."""

import collections
import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, UInt32

from mdlm.data.tokenizers import Tokenizer
from mdlm.errors import InputError
from mdlm.growing import GrowingText
from mdlm.parallel.placement import fitting_rows, gathered, mesh_of, spread
from mdlm.plugins import users_code
from mdlm.prompts import Template, to_canvas
from mdlm.sampling import Decoded, Denoiser, Sampler, Stops, decode
from mdlm.sampling.loop import frames, stream
from mdlm.sampling.results import Frame
from mdlm.sizes import round_up


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
    prompt: str
    text: str  # The continuation; for a puzzle, an infill or a draft, the completed whole.
    finish: str  # stop, length, filled (a whole), or step_cap.
    passes: int  # Model calls that this row needed.
    positions: int  # Token positions computed in them.
    tokens: int  # Tokens written, up to and including a stop.

    def to_json(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """With an input's other fields. One that has a name of ours is kept as `input_NAME`."""
        result = dataclasses.asdict(self)
        for name, value in fields.items():
            key = name
            while key in result or (key != name and key in fields):
                key = f"input_{key}"
            result[key] = value
        return result


class TimedBatch(NamedTuple):
    generations: list[Generation]
    seconds: float
    compile_seconds: float


@dataclasses.dataclass(frozen=True)
class Decoder:
    """One request. The templates given to it are all of one mode."""

    denoiser: Denoiser
    tokenizer: Tokenizer
    length: int
    sampler: Sampler
    stop: Sequence[str | int] = ()
    seed: int = 0

    def batches(
        self, templates: Sequence[Template], batch_size: int, first: int = 0
    ) -> Iterator[TimedBatch]:
        """From the template `first` on."""
        if batch_size < 1:
            raise InputError(f"batch_size is {batch_size}; set it to 1 or more")
        rows = min(batch_size, 1 << (len(templates) - 1).bit_length())
        for batch, arguments in self._calls(templates, rows, first):
            began = time.perf_counter()
            with self._blaming_foreign_rules():
                program = decode.lower(*arguments).compile()  # JAX keeps it for later.
            compiled = time.perf_counter()
            decoded = gathered(program(*arguments[:-1]))
            seconds = time.perf_counter() - compiled
            generations = [self.read(template, decoded, row) for row, template in enumerate(batch)]
            yield TimedBatch(generations, seconds, compiled - began)

    def frames(self, template: Template) -> Iterator[Frame]:
        """One template's steps, each a batch of one row."""
        return self._watched(frames, template)

    def stream(self, template: Template) -> Iterator[str | Generation]:
        """Pieces of one text as they become final, and then the generation."""
        strings, sent = [s for s in self.stop if isinstance(s, str)], 0
        text = GrowingText(self.tokenizer, template.tokens[: template.context], strings)
        for part in self._watched(stream, template):
            if isinstance(part, Decoded):
                whole = self.read(template, part, 0)
                yield from (whole.text[sent:], whole)
            elif template.continues:
                piece = text.add(part.tokens[part.fresh].tolist())
                sent += len(piece)
                yield piece

    def _watched(self, watch: Callable[..., Iterator[Any]], template: Template) -> Iterator[Any]:
        ((_, arguments),) = self._calls([template], 1)
        with self._blaming_foreign_rules():
            yield from map(gathered, watch(*arguments))

    def read(self, template: Template, decoded: Decoded, row: int) -> Generation:
        written, stopped = decoded.tokens[row][decoded.kept[row]].tolist(), decoded.stopped[row]
        ends_in_stop_id = stopped and written[-1] in (*self.tokenizer.stops, *self.stop)
        text = template.render(written[:-1] if ends_in_stop_id else written, self.tokenizer)
        # The text decides: the loop cannot see a character that two Hugging Face tokens share.
        cuts = [text.index(s) for s in self.stop if isinstance(s, str) and s in text]
        finish = "stop" if stopped or cuts else "length" if template.continues else "filled"
        return Generation(
            prompt=template.prompt,
            text=text[: min(cuts, default=None)],
            finish="step_cap" if decoded.capped[row] else finish,
            passes=int(decoded.passes[row]),
            positions=int(decoded.positions[row]),
            tokens=len(written),
        )

    def _calls(
        self, templates: Sequence[Template], rows: int, first: int = 0
    ) -> Iterator[tuple[Sequence[Template], tuple[Any, ...]]]:
        """Each batch, with the arguments of `decode`."""
        tokenizer, mesh = self.tokenizer, mesh_of(self.denoiser)
        rows, continues = (
            fitting_rows(rows, mesh),
            all(template.continues for template in templates),
        )
        if self.sampler.committer.causal and not continues:
            name = self.sampler.committer.name
            raise InputError(f"{name} sees nothing after a gap; give it a prompt to continue")
        stops = _make_stops(tokenizer, self.stop, continues)
        banned = banned_tokens(tokenizer, continues)
        keys = np.pad(_row_keys(templates, self.seed), [(0, rows), (0, 0)])
        slots = None
        if self.sampler.shadowing is not None and not continues:
            slots = round_up(max(template.editable for template in templates), 16)

        for start in range(first, len(templates), rows):
            batch = templates[start : start + rows]
            canvas = to_canvas(batch, rows, self.length, tokenizer.mask_id)
            canvas, key_data = spread((canvas, keys[start : start + rows]), mesh)
            row_keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
            shared = stops, jnp.asarray(banned), slots
            yield batch, (self.denoiser, self.sampler, canvas, row_keys, *shared)

    def _blaming_foreign_rules(self) -> contextlib.AbstractContextManager[None]:
        kinds = map(type, self.sampler.rules)
        foreign = [kind.__name__ for kind in kinds if not kind.__module__.startswith("mdlm.")]
        return users_code(f"the rule {foreign[0]}") if foreign else contextlib.nullcontext()


def banned_tokens(tokenizer: Tokenizer, continues: bool) -> Bool[np.ndarray, " V"]:
    banned = np.zeros(tokenizer.size, bool)
    banned[list(tokenizer.unused)] = True
    banned[list(tokenizer.stops)] = not continues  # A gap of fixed length has no early end.
    return banned


def _row_keys(templates: Sequence[Template], seed: int) -> UInt32[np.ndarray, "N 2"]:
    """A key belongs to the seed, the prompt and which repeat of it this is, not to its place."""
    repeats: collections.Counter[tuple[int, ...]] = collections.Counter()
    digests = bytearray()
    for template in templates:
        name = repr((int(seed), repeats[template.tokens], template.tokens))
        digests += hashlib.blake2b(name.encode(), digest_size=8).digest()
        repeats[template.tokens] += 1
    return np.frombuffer(digests, "<u4").reshape(-1, 2)


def _make_stops(tokenizer: Tokenizer, stop: Sequence[str | int], continues: bool) -> Stops:
    if stop and not continues:
        raise InputError("stops are not for gaps, drafts or puzzles; leave them out")
    strings = [s.encode(errors="replace") for s in stop if isinstance(s, str)]
    ids = [s for s in stop if not isinstance(s, str)]
    if b"" in strings:
        raise InputError("a stop string is empty; remove it")
    if bad := [
        token for token in ids if token == tokenizer.mask_id or not 0 <= token < tokenizer.size
    ]:
        raise InputError(
            f"the stop id {bad[0]} is no token; use 0 to {tokenizer.size - 1}, and not the mask"
        )
    pieces = list(map(tokenizer.piece, range(tokenizer.size))) if strings else []
    return Stops.build(tokenizer.size, [*tokenizer.stops, *ids], strings, pieces)
