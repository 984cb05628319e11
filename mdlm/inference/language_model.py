"""`LanguageModel`, the public interface to a trained model."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mdlm.checkpoints.convert.additions import export_addition
from mdlm.checkpoints.convert.exporting import export, reader_note
from mdlm.checkpoints.description import Description
from mdlm.core import arguments as kinds
from mdlm.core.errors import InputError, out_of_memory
from mdlm.core.progress import say
from mdlm.core.sizes import round_up
from mdlm.data.chat import with_template
from mdlm.data.pairs import Pair, encode_pair, pair_examples, prompt_ids
from mdlm.data.rows import Batch
from mdlm.data.tokenizers import Tokenizer
from mdlm.inference import probing
from mdlm.inference.generation import as_records, plan_jobs
from mdlm.inference.likelihood import check_length, likelihoods, pair_rows
from mdlm.inference.results import Generation, Likelihood, Outputs
from mdlm.inference.samplers import Spec
from mdlm.inference.templates import longest_row
from mdlm.model.config import compute_dtype
from mdlm.model.int8 import is_quantized
from mdlm.model.params import make_trainable
from mdlm.model.transformer import Transformer
from mdlm.sampling import Denoiser, Rule

Prompts = str | Iterable[Any]  # One text or list of ids, or a list of texts, id lists or chats.

_RULE = kinds.instance("a sampler's name or a Rule instance", str, Rule)
_STOP = kinds.TEXT | kinds.list_of("a list of strings and ids", kinds.TEXT | kinds.WHOLE)
_LIMIT, _TEXTS = kinds.WHOLE | kinds.NONE, kinds.TEXT | kinds.SEVERAL
_ONE_PROMPT = {
    "prompt": kinds.TEXT | kinds.IDS | kinds.list_of("one chat", kinds.instance("", Mapping)),
    "sampler": _RULE | kinds.list_of("a list of those", _RULE) | kinds.NONE,
    "chat": kinds.FLAG,
    "chat_template_kwargs": kinds.instance("a dict", Mapping, str) | kinds.NONE,
    "max_tokens": _LIMIT,
    "stop": _STOP,
    "seed": kinds.WHOLE,
}
_MANY_PROMPTS = _ONE_PROMPT | {
    **{
        name: kind | kinds.Kind("a list of those", lambda x, kind=kind: _all(kind, x))  # type: ignore[misc]
        for name, kind in _ONE_PROMPT.items()
        if name in ("max_tokens", "stop", "seed")
    },
    **{"prompts": _TEXTS, "infill": kinds.FLAG, "revise": kinds.FLAG},
    **{"max_gap": _LIMIT, "batch_size": _LIMIT},
}


def _all(kind: kinds.Kind, values: Any) -> bool:
    return isinstance(values, list) and all(map(kind.accepts, values))


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """A model with its tokenizer and its recipe (training config). `mdlm.load` creates one."""

    denoiser: Denoiser = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    config: ConfigDict = dataclasses.field(repr=False)
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)  # Path, step and weights.
    # The calibrated `auto` sampler, if there is one.
    auto: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    # If `auto` rounded a denoiser's weights on a CPU: that one, and a reader of its float32 form.
    _originals: tuple[Denoiser, Callable[[], Transformer]] | None = dataclasses.field(
        default=None, repr=False
    )

    @property
    def description(self) -> Description:
        return Description.of(self.config, self.tokenizer)

    @kinds.checks(**_MANY_PROMPTS)
    def generate(
        self,
        prompts: Prompts,
        sampler: Spec = None,
        *,
        infill: bool = False,
        revise: bool = False,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | list[int | None] | None = None,
        max_gap: int | None = None,
        stop: str | Sequence[str | int | Sequence[str | int]] = (),
        seed: int | list[int] = 0,
        batch_size: int | None = None,
        **settings: Any,
    ) -> list[Generation]:
        """Returns one `Generation` for each prompt, in order.

        Args:
            prompts: Literal texts, or puzzles for a Sudoku model. A list of messages is a chat,
                and a list of token ids is used exactly as it is.
            sampler: A name such as "confidence", a stack such as "less+asrd", a `Rule`, or a list
                of names and rules. The default is the model's own sampler.
            infill: Whether `<mask>`, `<mask:8>` and `<mask:?>` in the prompts mark gaps to fill,
                of one token, eight tokens and any length.
            revise: Whether the prompts are drafts to repair.
            chat: Whether each text is a user's turn in the model's chat template.
            chat_template_kwargs: The template's variables, such as `{"enable_thinking": False}`.
            max_tokens: The longest continuation. The default is the recipe's `data.answer_length`,
                or else what fits the model's length.
            max_gap: The most tokens in a `<mask:?>`. The default is 16, or fewer if needed to fit.
            stop: Strings or token ids that end a continuation, in addition to EOS.
            batch_size: The default is 32 rows, or fewer if those do not fit in memory.
            **settings: Sampler settings such as `temperature=0.8`, and constraints or guidance
                such as `regex="[0-9]+"` (see `Controls`).

        `max_tokens`, `stop`, `seed` and any of the `settings` may be a list with one value for
        each prompt.

        Example:
            >>> import mdlm
            >>> model = mdlm.load("tiny-sudoku")
            >>> (result,) = model.generate("53..7...." + "." * 72)
            >>> result.text[:2], len(result.text), result.finish
            ('53', 81, 'filled')
        """
        model = with_chat_template(self, arguments=chat_template_kwargs)
        records = as_records(prompts, self.tokenizer)
        options = settings | {"seed": seed, "max_tokens": max_tokens, "stop": stop}
        mode = {"infill": infill, "revise": revise, "chat": chat, "max_gap": max_gap}
        results: dict[int, Generation] = {}
        for indices, decoder, templates in [*plan_jobs(model, records, sampler, mode, options)]:
            results.update(zip(indices, decoder.generations(templates, batch_size), strict=True))
        return [results[index] for index in range(len(records))]

    @kinds.checks(**_ONE_PROMPT)
    def stream(
        self,
        prompt: Prompts,
        sampler: Spec = None,
        *,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str | int] = (),
        seed: int = 0,
        **settings: Any,
    ) -> Iterator[str]:
        """Yields the text that `generate` returns for one prompt, in pieces as they become final.

        Args:
            prompt: A text, token ids, chat messages, or a puzzle, whose solution comes whole.
            sampler: As in `generate`, like the remaining arguments.
            stop: Text that may be the start of a stop string is held back until that is known.
        """
        model = with_chat_template(self, arguments=chat_template_kwargs)
        if unknown := settings.keys() & {"infill", "max_gap", "revise", "batch_size"}:
            raise InputError(f"stream takes no {min(unknown)}; leave it out, or use generate")
        records, mode = as_records([prompt], self.tokenizer, "prompt"), {"revise": False}
        options = settings | {"seed": seed, "max_tokens": max_tokens, "stop": stop}
        ((_, decoder, templates),) = plan_jobs(
            model, records, sampler, mode | {"chat": chat}, options
        )
        return (part for part in decoder.stream(*templates) if isinstance(part, str) and part)

    @kinds.checks(ids=kinds.list_of("a list of rows of token ids, as in [[5, 2]]", kinds.IDS))
    def forward(self, ids: Iterable[Any]) -> Outputs:
        """Returns the logits and last hidden states for rows of token ids, which may be ragged.

        An autoregressive model attends causally, and its logits at position i predict token i + 1.
        Any other model makes one denoising pass, and its logits at i predict token i.

        Example:
            >>> import mdlm
            >>> model = mdlm.load("tiny-sudoku")
            >>> ids = model.tokenizer.encode("12345678") + [model.tokenizer.mask_id] * 73
            >>> model.tokenizer.decode([model.forward([ids]).logits[0, 8].argmax()])
            '9'
        """
        rows = [self.tokenizer.checked_ids("ids", row) for row in ids]
        if not (rows and all(rows)):
            raise InputError("ids is empty, or has an empty row; give each row a token or more")
        with out_of_memory("give fewer or shorter rows of ids"):
            return probing.forward(self._transformer, rows, longest_row(self.description))

    @kinds.checks(texts=_TEXTS, prompts=_TEXTS | kinds.NONE, seed=kinds.WHOLE)
    @kinds.checks(draws=kinds.COUNT, batch_size=kinds.COUNT)
    def log_likelihood(
        self,
        texts: Prompts,
        prompts: Prompts | None = None,
        *,
        draws: int = 16,
        seed: int = 0,
        batch_size: int = 8,
    ) -> list[Likelihood]:
        """Returns the log-likelihood of each text, or a lower bound on it, and says which.

        Args:
            texts: Strings, or lists of token ids. No EOS is added.
            prompts: What each text continues. A prompt may also be a chat.
            draws: How many random noisings of a text estimate a diffusion model's bound.

        Example:
            >>> import mdlm
            >>> (result,) = mdlm.load("tiny-sudoku").log_likelihood("123456789", draws=2)
            >>> result.log_prob < 0, result.exact, result.tokens
            (True, False, 9)
        """
        pairs = self._pairs(texts, prompts)
        size = min(batch_size, 1 << (len(pairs) - 1).bit_length())
        with out_of_memory("lower batch_size"):
            return likelihoods(self, pairs, draws=draws, batch_size=size, seed=seed % 2**32)

    @kinds.checks(texts=_TEXTS, prompts=_TEXTS | kinds.NONE)
    def batch(self, texts: Prompts, prompts: Prompts | None = None) -> Batch:
        """Returns training rows of `texts`, padded to a multiple of 32 tokens.

        With `prompts`, each text is a response: only it is a target, and EOS follows it.
        """
        pairs, about = self._pairs(texts, prompts), self.description
        end = self.tokenizer.roles.suffix if prompts is None else [self.tokenizer.eos_id]
        longest = max((len(pair.tokens) for pair in pairs), default=1) + len(end)
        check_length(longest, about.length)
        width = min(round_up(round_up(longest), about.block_size or 1), about.length)
        if prompts is None:
            return pair_rows(pairs, end, width)
        return pair_examples(pairs, end[0], width, about.block_size).batch()

    @property
    def module(self) -> Transformer:
        """The Flax NNX module, with float32 weights. Training it in place changes this model."""
        return make_trainable(self._transformer, self._unrounded())

    @kinds.checks(path=kinds.PATH, dtype=kinds.one_of("float32", "bfloat16"), adapter=kinds.FLAG)
    def save(
        self, path: str | os.PathLike, dtype: str = "float32", *, adapter: bool = False
    ) -> None:
        """Writes the model to a new Hugging Face folder, as `mdlm-export` does.

        With `adapter`, the folder holds only the LoRA adapters or the drafter, and names its base.
        """
        model = dataclasses.replace(self, denoiser=self._unrounded())
        if adapter:
            export_addition(model, Path(path), dtype)
        elif note := reader_note(export(model, Path(path), dtype)):
            say(f"{path}: {note}")

    @property
    def _transformer(self) -> Transformer:
        if not isinstance(self.denoiser, Transformer):
            raise InputError(
                "this needs one of mdlm's own transformers; use a model from mdlm.load"
            )
        return self.denoiser

    def _unrounded(self) -> Transformer:
        if is_quantized(self._transformer):
            raise InputError("int8 weights are only for sampling; load the model without quantize")
        rounded, read = self._originals or (None, None)
        if read and rounded is self.denoiser and self._transformer.table.dtype != "float32":
            return read()
        return self._transformer

    def _pairs(self, texts: Prompts, prompts: Prompts | None) -> list[Pair]:
        """Tokenizes each text after its prompt. Token ids without a prompt get no prefix."""
        tokenizer, pairs = self.tokenizer, []
        answers = as_records(texts, tokenizer, "texts")
        given = as_records([""] * len(answers) if prompts is None else prompts, tokenizer)
        if len(given) != len(answers):
            raise InputError(f"prompts has {len(given)} items; give one for each of the texts")
        for prompt, text in zip(given, answers, strict=True):
            if "messages" in text.fields or not (text.ids or text.prompt):
                raise InputError(f"{text.where} is empty or a chat; give strings or ids as texts")
            if tokenizer.mask_id in text.ids:
                raise InputError(f"{text.where} has the mask id; give texts without masks")
            if text.ids:
                before = [] if prompts is None else prompt_ids(prompt, tokenizer)
                pairs.append(Pair([*before, *text.ids], len(before)))
            else:
                fields = prompt.fields | {"response": text.prompt}
                pairs.append(
                    encode_pair(prompt._replace(fields=fields, where=text.where), tokenizer)
                )
        return pairs


def precision_of(model: LanguageModel) -> dict[str, Any]:
    """Returns the model's arithmetic, as reports record it."""
    dtype = compute_dtype(model.config.model.dtype, model.config.model.width)
    return {"precision": dtype, "quantize": "int8" if is_quantized(model.denoiser) else None}


def with_chat_template(
    model: LanguageModel,
    template: str | None = None,
    arguments: Mapping[str, Any] | str | None = None,
) -> LanguageModel:
    """Returns the model with another chat template, or with variables for its own."""
    if template is None and not arguments:
        return model
    return dataclasses.replace(model, tokenizer=with_template(model.tokenizer, template, arguments))
