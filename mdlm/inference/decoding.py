"""Runs templates through the sampling loop, and reads the results back as text."""

import contextlib
import dataclasses
import hashlib
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from mdlm.core.errors import InputError, out_of_memory
from mdlm.core.plugins import users_code
from mdlm.core.progress import say
from mdlm.core.sizes import BUCKET, USUAL_BATCH, round_up, round_up_geometrically
from mdlm.data.tokenizers import Tokenizer
from mdlm.inference.control.lengths import Search
from mdlm.inference.control.request import Controls, PreparedControls
from mdlm.inference.detokenizer import Detokenizer
from mdlm.inference.executables import Executables
from mdlm.inference.keys import row_keys
from mdlm.inference.per_prompt import PerPrompt
from mdlm.inference.prompts import Template, extents, free_gaps, to_canvas
from mdlm.inference.results import Generation
from mdlm.inference.running import BatchTooLarge, check_single_row, placed, run, streamed
from mdlm.parallel import hosts
from mdlm.parallel.memory import capacity
from mdlm.parallel.placement import device_of, fitting_rows, gathered, mesh_of
from mdlm.sampling import Denoiser, Rule, Sampler, Stops
from mdlm.sampling.loop import Job, frames
from mdlm.sampling.requests import Requests
from mdlm.sampling.results import Frame, Result

_COARSE_BUCKETS = 256, 128  # Of the context and of the window.


class TimedBatch(NamedTuple):
    generations: list[Generation]
    seconds: float
    compile_seconds: float


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Decodes one request. Its templates must share a mode, such as continuation or infilling."""

    denoiser: Denoiser
    tokenizer: Tokenizer
    length: int
    sampler: Sampler
    stop: Sequence[str | int] = ()
    seed: int = 0
    controls: Controls = dataclasses.field(default_factory=Controls)
    refill: bool = True  # False runs each batch until its slowest row is done.
    few_shapes: bool = False  # Pads geometrically, which bounds the number of programs.
    per_prompt: PerPrompt = PerPrompt()  # noqa: RUF009
    executables: Executables = Executables()  # noqa: RUF009
    _steerings: dict[bool, PreparedControls] = dataclasses.field(default_factory=dict, repr=False)

    def batches(
        self, templates: Collection[Template], batch_size: int | None, first: int = 0
    ) -> Iterator[TimedBatch]:
        """Yields batches of generations from template `first` on, holding few in memory.

        A `batch_size` of None means `USUAL_BATCH`, or fewer rows if those do not fit in memory.
        """
        rows = self.rows(templates, batch_size)
        if self.searches(templates):
            if any(self.per_prompt):
                raise InputError("the search for a gap's length takes no lists; give single values")
            keyed = zip(templates, self._row_keys(templates), strict=True)
            for template, key in itertools.islice(keyed, first, None):
                seeded = dataclasses.replace(self, seed=int.from_bytes(key[:4], "little"))
                yield seeded._searched(template, batch_size or USUAL_BATCH)
            return
        while first < len(templates):
            try:
                for batch, decoded, *times in self.decoded(templates, rows, first):
                    read = [self.read(x, decoded, row, first + row) for row, x in enumerate(batch)]
                    first += len(batch)
                    yield TimedBatch(read, *times)
            except BatchTooLarge as error:
                if batch_size or not (rows := error.fewer_rows()):
                    raise
                say(f"Using batches of {rows}, since more rows do not fit.")

    def generations(
        self, templates: Collection[Template], batch_size: int | None
    ) -> list[Generation]:
        return [each for batch in self.batches(templates, batch_size) for each in batch.generations]

    def rows(self, templates: Collection[Template], batch_size: int | None) -> int:
        """Returns the batch size, capped for few templates and rounded to suit the mesh."""
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size is {batch_size}; set it to 1 or more")
        rows = min(batch_size or USUAL_BATCH, 1 << (len(templates) - 1).bit_length())
        return fitting_rows(rows, mesh_of(self.denoiser))

    def searches(self, templates: Collection[Template]) -> bool:
        """Whether the lengths of free gaps must be tried one by one, as the sampler cannot edit."""
        return self.sampler.committer.loop != "editing" and any(x.free for x in templates)

    def refills(self, rows: int) -> bool:
        """Returns whether finished rows are replaced by waiting ones (continuous batching)."""
        # A user's `wrap` sees the whole batch, and may rely on the rows staying where they are.
        wraps = any(rule.has("wrap") for rule in self._foreign_rules)
        return self.refill and rows > 1 and not (wraps or mesh_of(self.denoiser))

    def decoded(
        self, templates: Collection[Template], rows: int, first: int = 0
    ) -> Iterator[tuple[Sequence[Template], Result, float, float]]:
        """Yields each batch's templates, result, running seconds and compiling seconds."""
        rows = fitting_rows(rows, mesh_of(self.denoiser))
        jobs = self.jobs(templates, rows, first)
        results = run(jobs, self.refills(rows), self._capacity, self.executables)
        for batch in _batched(templates, rows, first):
            with self._explaining_failures(rows):
                result = next(results)
            yield batch, *result

    def _searched(self, template: Template, batch_size: int) -> TimedBatch:
        if not template.free:
            return next(self.batches([template], 1))
        began, search = time.perf_counter(), Search(self, template, batch_size)
        result, compiling = search.best(), search.compile_seconds
        return TimedBatch([result], time.perf_counter() - began - compiling, compiling)

    def frames(self, template: Template) -> Iterator[Frame]:
        """Yields the state after each decoding step of one template, as a batch of one row."""
        if template.free:
            raise InputError("a trace has fixed positions; give the gap's length, as in <mask:8>")
        return self._watched(frames, template)

    def stream(self, template: Template) -> Iterator[str | Generation]:
        """Yields pieces of text as they become final, and then the `Generation`."""
        if template.free:
            (whole,) = self.generations([template], None)
            yield from (whole.text, whole)
            return
        strings, sent = [s for s in self.stop if isinstance(s, str)], 0
        text = Detokenizer(self.tokenizer, template.tokens[: template.context], strings)
        for part in self._watched(lambda job: streamed(job, self.executables), template):
            if isinstance(part, Result):
                whole = self.read(template, part, 0)
                yield from (whole.text[sent:], whole)
            elif template.continues:
                piece = text.add(part.tokens[part.fresh].tolist())
                sent += len(piece)
                yield piece

    def _watched(self, watch: Callable[[Job], Iterator[Any]], template: Template) -> Iterator[Any]:
        (job,) = self.jobs([template], self.rows([template], 1))
        with self._explaining_failures(1):
            check_single_row(job := placed(job), self._capacity)
            yield from map(gathered, watch(job))

    def read(self, template: Template, result: Result, row: int, index: int = 0) -> Generation:
        """Returns the result in a batch's `row`, which holds the job's prompt number `index`."""
        decoded, record = result
        step, log_prob = (x[row][decoded.kept[row]].tolist() for x in record[:2])
        written, stopped = decoded.tokens[row][decoded.kept[row]].tolist(), decoded.stopped[row]
        stop = self.per_prompt.stops[index] if self.per_prompt.stops else self.stop
        ends_in_stop_id = stopped and written[-1] in (*self.tokenizer.stops, *stop)
        if template.free:
            spans = zip(template.starts(self.tokenizer.mask_id), template.gaps, strict=True)
            sizes = [int(decoded.kept[row, start : start + gap].sum()) for start, gap in spans]
            template = template.resized(sizes, self.tokenizer)
        text = template.render(written[:-1] if ends_in_stop_id else written, self.tokenizer)
        if matcher := self.steering(template.continues).matcher(index):
            matcher.verify(text)
        # The text decides where to cut, since the loop cannot see a character that is split over
        # two Hugging Face tokens.
        cuts = [text.index(s) for s in stop if isinstance(s, str) and s in text]
        finish = "stop" if stopped or cuts else "length" if template.continues else "filled"
        return Generation(
            prompt=template.prompt,
            text=text[: min(cuts, default=None)],
            finish="step_cap" if decoded.capped[row] else finish,
            passes=int(decoded.passes[row]),
            positions=int(decoded.positions[row]),
            tokens=len(written),
            token_ids=tuple(written),
            log_probs=tuple(None if math.isnan(x) else x for x in log_prob),
            steps=tuple(None if x < 0 else x for x in step),
        )

    def jobs(self, templates: Collection[Template], rows: int, first: int = 0) -> Iterator[Job]:
        tokenizer, mesh = self.tokenizer, mesh_of(self.denoiser)
        continues = all(template.continues for template in templates)
        if self.sampler.committer.loop in ("causal", "streaming") and not continues:
            name = self.sampler.committer.name
            raise InputError(f"{name} sees nothing after a gap; give it a prompt to continue")
        self.controls.check(self.sampler, next(iter(templates)), self.stop)
        stops, steering = _make_stops(tokenizer, self.stop, continues), self.steering(continues)
        for index, template in enumerate(templates if steering.matcher() else ()):
            steering.matcher(index).check([template])
        if mesh and jax.process_count() > 1:
            self._check_hosts(templates)
        sampler, banned, slots = steering.sampler(self.sampler), jnp.asarray(steering.banned), None
        if self.sampler.shadowing is not None and not continues:
            slots = round_up(max(template.editable for template in templates), 16)

        own_stops = _alike_stops(tokenizer, self.per_prompt.stops, continues)
        free = any(template.free for template in templates)
        if self.few_shapes:
            stops = stops.padded(round_up_geometrically(stops.stopped + 1, 2, 4))
        keys = _batched(self._row_keys(templates), rows, first)
        for batch, digests in zip(_batched(templates, rows, first), keys, strict=True):
            multiples = self.multiples(batch, rows)
            canvas = to_canvas(batch, rows, self.length, tokenizer.mask_id, multiples)
            width = canvas.tokens.shape[1]
            own = [steering.row_settings(x, i, width) for i, x in enumerate(batch, first)]
            for row, row_stops in zip(own, own_stops[first : first + rows], strict=False):
                row["stops"] = row_stops
            own += own[-1:] * (rows - len(own))  # Spare rows are done from the start.
            settings = jax.tree.map(lambda *x: np.stack(x), *own)
            settings |= self.per_prompt.settings_of(first, rows)
            if free:
                settings["edit.gaps"] = free_gaps(batch, canvas.editable.shape, tokenizer.mask_id)
            bits = np.frombuffer(b"".join(digests).ljust(8 * rows, b"\0"), "<u4").reshape(-1, 2)
            wrapped = jax.random.wrap_key_data(jnp.asarray(bits), impl="threefry2x32")
            requests = Requests.of(wrapped, **settings)
            yield Job(self.denoiser, sampler, canvas, requests, stops, banned, slots)
            first += len(batch)

    def multiples(self, templates: Sequence[Template], rows: int) -> Sequence[int]:
        """Returns the multiples to which a batch's context and window are padded."""
        # With an exact cache, padding costs only cache slots, and few rows have few of those.
        cheap = templates[0].continues and self.sampler.caches_exactly(self.denoiser)
        if self.few_shapes:
            least, factor = (_COARSE_BUCKETS[0], 4) if cheap else (BUCKET, 2)
            return [round_up_geometrically(size, least, factor) for size in extents(templates)]
        coarse = cheap and rows <= 4 and self.length >= _COARSE_BUCKETS[0]
        return _COARSE_BUCKETS if coarse else (BUCKET, BUCKET)

    def _row_keys(self, templates: Collection[Template]) -> Iterator[bytes]:
        return row_keys(templates, self.per_prompt.seeds or itertools.repeat(self.seed))

    def _check_hosts(self, templates: Collection[Template]) -> None:
        digest = hashlib.sha256()
        for key in self._row_keys(templates):
            digest.update(key)
        if not hosts.agree([digest.hexdigest(), self.sampler.settings()]):
            raise InputError("the processes differ in their prompts or settings; give all the same")

    def steering(self, continues: bool) -> PreparedControls:
        if continues not in self._steerings:
            ids = [*self.tokenizer.stops, *(s for s in self.stop if not isinstance(s, str))]
            banned = banned_tokens(self.tokenizer, continues)
            parts = self.controls, self.tokenizer, banned, ids * continues, self.per_prompt.patterns
            self._steerings[continues] = PreparedControls(*parts, few_shapes=self.few_shapes)
        return self._steerings[continues]

    @property
    def _capacity(self) -> int:
        """The bytes that a device has room for. All hosts must agree, to choose the same batch."""
        own = capacity(device_of(self.denoiser))
        return hosts.from_first(lambda: own) if mesh_of(self.denoiser) else own

    @property
    def _foreign_rules(self) -> list[Rule]:
        return [x for x in self.sampler.rules if not type(x).__module__.startswith("mdlm.")]

    @contextlib.contextmanager
    def _explaining_failures(self, rows: int) -> Iterator[None]:
        foreign = [type(rule).__name__ for rule in self._foreign_rules]
        setting = (
            "--batch_size" if rows > fitting_rows(1, mesh_of(self.denoiser)) else "--max_tokens"
        )
        with (
            users_code(f"the rule {foreign[0]}") if foreign else contextlib.nullcontext(),
            out_of_memory(f"lower {setting}"),
        ):
            yield


def banned_tokens(tokenizer: Tokenizer, continues: bool) -> Bool[np.ndarray, " V"]:
    banned = np.zeros(tokenizer.size, bool)
    banned[list(tokenizer.unused)] = True
    banned[list(tokenizer.stops)] = not continues  # A fixed-length gap cannot end early.
    return banned


def _batched(items: Iterable[Any], size: int, first: int) -> Iterator[list[Any]]:
    rest = itertools.islice(items, first, None)
    return iter(lambda: [*itertools.islice(rest, size)], [])


def _alike_stops(
    tokenizer: Tokenizer, lists: Sequence[Sequence[str | int]], continues: bool
) -> list[Stops]:
    """Returns the automaton of each list of stops, padded to one shape."""
    made = {x: _make_stops(tokenizer, x, continues) for x in dict.fromkeys(map(tuple, lists))}
    states = max((stops.stopped + 1 for stops in made.values()), default=0)
    made = {x: stops.padded(states) for x, stops in made.items()}
    return [made[tuple(x)] for x in lists]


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
