"""A trained model as users hold it: text in, text out."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from mdlm import prompts
from mdlm.data.files import Record, read_records
from mdlm.data.tokenizers import Tokenizer
from mdlm.decoding import Decoder, Generation
from mdlm.errors import InputError
from mdlm.samplers import Spec, resolve_sampler
from mdlm.sampling import Denoiser, Sampler
from mdlm.sampling.denoiser import abilities


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """A model with its tokenizer and its recipe. `mdlm.load` makes one."""

    denoiser: Denoiser = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    config: ConfigDict = dataclasses.field(repr=False)
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)  # Path, step and weights.
    auto: dict[str, Any] | None = dataclasses.field(default=None, repr=False)  # If calibrated.

    def generate(
        self,
        prompts: str | Sequence[str],
        sampler: Spec = None,
        *,
        infill: bool = False,
        revise: bool = False,
        max_tokens: int | None = None,
        stop: str | Sequence[str | int] = (),
        seed: int = 0,
        batch_size: int = 32,
        **settings: Any,
    ) -> list[Generation]:
        """One generation for each prompt, in order.

        Prompts are literal text, or puzzles for a Sudoku model. With `infill`, `<mask>` and
        `<mask:8>` in them mark gaps. With `revise` they are drafts to repair. A continuation ends
        at EOS, at any string or token id in `stop`, or after `max_tokens` (by default, the
        model's length or what is left of it). `settings` are the sampler's, as `temperature=0.8`.
        """
        prompts = [prompts] if isinstance(prompts, str) else prompts
        records = [Record(prompt, {}, f"prompt {i}") for i, prompt in enumerate(prompts, 1)]
        templates = make_templates(
            self, records, infill=infill, revise=revise, max_tokens=max_tokens
        )
        stack = make_sampler(self, sampler, settings, revise=revise)
        decoder = make_decoder(self, stack, stop, seed)
        return [g for batch in decoder.batches(templates, batch_size) for g in batch.generations]

    def stream(
        self,
        prompt: str,
        sampler: Spec = None,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str | int] = (),
        seed: int = 0,
        **settings: Any,
    ) -> Iterator[str]:
        """The text that `generate` gives for one prompt, a finished block at a time."""
        (template,) = make_templates(self, [Record(prompt, {}, "prompt")], max_tokens=max_tokens)
        decoder = make_decoder(self, make_sampler(self, sampler, settings), stop, seed)
        return (part for part in decoder.stream(template) if isinstance(part, str) and part)


def longest_row(model: LanguageModel) -> int:
    """A block model slides its window, unless it has learnt a vector for each position."""
    slides = "blocks" in abilities(model.denoiser) and not model.config.model.position_features
    return prompts.LONGEST if slides else model.config.data.length


def make_sampler(
    model: LanguageModel, spec: Spec, settings: Mapping[str, Any], *, revise: bool = False
) -> Sampler:
    """The sampler under the model's recipe, if it fits the model and the job."""
    if spec == "auto":
        if model.auto is None:
            raise InputError(
                "this checkpoint has no `auto` sampler for its step and weights; "
                "choose one with `python -m eval calibrate`"
            )
        spec, settings = model.auto["sampler"], {**model.auto["settings"], **settings}
    sampler = resolve_sampler(spec, model.config.sampler.to_dict(), settings)
    try:
        sampler.check(model.denoiser)
    except ValueError as error:
        raise InputError(str(error)) from None
    if revise and not any(rule.repairs for rule in sampler.rules):
        raise InputError("this sampler cannot repair a draft; use `reflect` or `revise`")
    return sampler


def make_decoder(
    model: LanguageModel, sampler: Sampler, stop: str | Sequence[str | int], seed: int
) -> Decoder:
    stop = [stop] if isinstance(stop, str) else stop
    return Decoder(model.denoiser, model.tokenizer, longest_row(model), sampler, stop, seed)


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
    revise: bool = False,
    max_tokens: int | None = None,
) -> list[prompts.Template]:
    """Checks and encodes every prompt, so that a bad one is refused before any is run."""
    tokenizer, usual = model.tokenizer, model.config.data.length
    puzzles = model.config.data.kind == "sudoku"
    length = usual if puzzles else longest_row(model)
    if max_tokens is not None and (infill or revise or puzzles):
        raise InputError("max_tokens is not for gaps, drafts or puzzles; leave it out")
    if max_tokens is not None and max_tokens < 1:
        raise InputError(f"max_tokens is {max_tokens}; set it to 1 or more")
    if infill and puzzles:
        raise InputError("a Sudoku model does not infill; give a prompt with . for each blank")
    if infill and revise:
        raise InputError("a draft to revise has no gaps; give it as a prompt")

    def template(prompt: str) -> prompts.Template:
        if puzzles:
            return prompts.puzzle_template(prompt, tokenizer, length, revise)
        if infill or revise:
            make = prompts.infill_template if infill else prompts.draft_template
            return make(prompt, tokenizer, length)
        block = model.config.model.block_size
        return prompts.continuation_template(prompt, tokenizer, length, max_tokens, usual, block)

    templates = []
    for prompt, _, where in records:
        try:
            templates.append(template(prompt))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    return templates
