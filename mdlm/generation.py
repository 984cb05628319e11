"""Text in, text out."""

import collections
import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt32
from ml_collections import ConfigDict

from mdlm.data.files import Record, read_records
from mdlm.data.tokenizers import Tokenizer
from mdlm.errors import InputError
from mdlm.plugins import users_code
from mdlm.prompts import (
    Template,
    continuation_template,
    infill_template,
    puzzle_template,
    to_canvas,
)
from mdlm.samplers import resolve_sampler
from mdlm.sampling import Decoded, Denoiser, Rule, Sampler, Stops, decode


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
    prompt: str
    text: str  # The continuation; for a puzzle or an infill, the completed whole.
    finish: str  # stop, length, filled (a puzzle or an infill), or step_cap.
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
class LanguageModel:
    """A model with its tokenizer and its recipe. `mdlm.load` makes one."""

    denoiser: Denoiser = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    config: ConfigDict = dataclasses.field(repr=False)
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)  # Path, step and weights.

    def generate(
        self,
        prompts: str | Sequence[str],
        sampler: str | Rule | None = None,
        *,
        infill: bool = False,
        max_tokens: int | None = None,
        stop: str | Sequence[str | int] = (),
        seed: int = 0,
        batch_size: int = 32,
        **settings: Any,
    ) -> list[Generation]:
        """One generation for each prompt, in order.

        Prompts are literal text, or puzzles for a Sudoku model. With `infill`, `<mask>` and
        `<mask:8>` in them mark gaps. A continuation ends at EOS, at any string or token id in
        `stop`, or after `max_tokens` (by default, at the model's length). `settings` are the
        sampler's, such as `temperature=0.8`.
        """
        prompts = [prompts] if isinstance(prompts, str) else prompts
        records = [Record(prompt, {}, f"prompt {i}") for i, prompt in enumerate(prompts, 1)]
        batches = run_batches(
            self,
            make_templates(self, records, infill=infill, max_tokens=max_tokens),
            resolve_sampler(sampler, self.config.sampler.to_dict(), settings),
            stop=[stop] if isinstance(stop, str) else stop,
            seed=seed,
            batch_size=batch_size,
        )
        return [generation for batch in batches for generation in batch.generations]


def empty_prompt(model: LanguageModel) -> str:
    data = model.config.data
    return "." * data.length if data.kind == "sudoku" else ""


def read_prompts(model: LanguageModel, path: str) -> list[Record]:
    puzzles = model.config.data.kind == "sudoku"
    return read_records(path, ("prompt", "puzzle") if puzzles else ("prompt",))


def make_templates(
    model: LanguageModel,
    records: Sequence[Record],
    *,
    infill: bool = False,
    max_tokens: int | None = None,
) -> list[Template]:
    """Checks and encodes every prompt, so that a bad one is refused before any is run."""
    tokenizer, length = model.tokenizer, model.config.data.length
    puzzles = model.config.data.kind == "sudoku"
    if max_tokens is not None and (infill or puzzles):
        raise InputError("max_tokens is for continuations, not for gaps or puzzles; leave it out")
    if max_tokens is not None and max_tokens < 1:
        raise InputError(f"max_tokens is {max_tokens}; set it to 1 or more")
    if infill and puzzles:
        raise InputError("a Sudoku model does not infill; give a prompt with . for each blank")
    templates = []
    for prompt, _, where in records:
        try:
            if infill:
                templates.append(infill_template(prompt, tokenizer, length))
            elif puzzles:
                templates.append(puzzle_template(prompt, tokenizer, length))
            else:
                templates.append(continuation_template(prompt, tokenizer, length, max_tokens))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    return templates


def run_batches(
    model: LanguageModel,
    templates: Sequence[Template],
    sampler: Sampler,
    *,
    stop: Sequence[str | int] = (),
    seed: int = 0,
    batch_size: int = 32,
) -> Iterator[TimedBatch]:
    """Generates, batch by batch. The templates are all continuations, or all wholes."""
    if batch_size < 1:
        raise InputError(f"batch_size is {batch_size}; set it to 1 or more")
    tokenizer = model.tokenizer
    continues = all(template.continues for template in templates)
    stops = _make_stops(tokenizer, stop, continues)
    banned = np.zeros(tokenizer.size, bool)
    banned[list(tokenizer.unused)] = True
    banned[tokenizer.eos_id] = not continues  # A gap of fixed length has no early end.
    kinds = map(type, sampler.rules)
    foreign = [kind.__name__ for kind in kinds if not kind.__module__.startswith("mdlm.")]
    rows = min(batch_size, 1 << (len(templates) - 1).bit_length())
    keys = jnp.pad(_row_keys(templates, seed), [(0, rows), (0, 0)])

    for start in range(0, len(templates), rows):
        batch = templates[start : start + rows]
        canvas = to_canvas(batch, rows, model.config.data.length, tokenizer.mask_id)
        row_keys = jax.random.wrap_key_data(keys[start : start + rows], impl="threefry2x32")
        arguments = model.denoiser, sampler, canvas, row_keys, stops, jnp.asarray(banned)
        began = time.perf_counter()
        with users_code(f"the rule {foreign[0]}") if foreign else contextlib.nullcontext():
            program = decode.lower(*arguments).compile()  # JAX keeps it for the next batch.
        compiled = time.perf_counter()
        decoded = jax.device_get(program(*arguments))
        seconds = time.perf_counter() - compiled
        generations = [
            _generation(template, Decoded(*(x[row] for x in decoded)), tokenizer, stop)
            for row, template in enumerate(batch)
        ]
        yield TimedBatch(generations, seconds, compiled - began)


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
        raise InputError("stops are for continuations, not for gaps or puzzles; leave them out")
    strings = [s.encode(errors="replace") for s in stop if isinstance(s, str)]
    ids = [s for s in stop if not isinstance(s, str)]
    if b"" in strings:
        raise InputError("a stop string is empty; remove it")
    if bad := [token for token in ids if not 0 <= token <= tokenizer.eos_id]:
        raise InputError(f"the stop id {bad[0]} is no token; use 0 to {tokenizer.eos_id}")
    pieces = tokenizer.pieces() if strings else []
    return Stops.build(tokenizer.size, [tokenizer.eos_id, *ids], strings, pieces)


def _generation(
    template: Template, row: Decoded, tokenizer: Tokenizer, stop: Sequence[str | int]
) -> Generation:
    written = row.tokens[row.kept].tolist()
    ends_in_stop_id = row.stopped and written[-1] in (tokenizer.eos_id, *stop)
    text = template.render(written[:-1] if ends_in_stop_id else written, tokenizer)
    # The text decides: the loop cannot see a character that two Hugging Face tokens share.
    cuts = [text.index(s) for s in stop if isinstance(s, str) and s in text]
    finish = "stop" if row.stopped or cuts else "length" if template.continues else "filled"
    return Generation(
        prompt=template.prompt,
        text=text[: min(cuts, default=None)],
        finish="step_cap" if row.capped else finish,
        passes=int(row.passes),
        positions=int(row.positions),
        tokens=len(written),
    )
