"""Registers the model `mdlm` with `lm-eval`, so that it can run any checkpoint and sampler."""

import collections
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax

from mdlm.checkpoints.opening import Devices
from mdlm.checkpoints.weights import Step
from mdlm.cli.common import Parser, add_job_flags, job_on_mesh, one_line_errors
from mdlm.configs import base
from mdlm.core.errors import InputError
from mdlm.core.plugins import optional_module
from mdlm.core.progress import progress, say_once
from mdlm.data import chat
from mdlm.data.messages import Messages
from mdlm.data.pairs import Pair
from mdlm.inference.decoding import TimedBatch
from mdlm.inference.generation import make_decoder, make_sampler
from mdlm.inference.likelihood import Continuation, longest_pair, score_continuations
from mdlm.inference.loading import load
from mdlm.inference.templates import continuation, longest_row, missing_opening
from mdlm.parallel.placement import mesh_of

with one_line_errors():
    _LM: Any = optional_module("lm_eval.api.model", extra="lm-eval").LM
    # lm-eval loads its built-in models only while its registry is empty.
    optional_module("lm_eval.models", extra="lm-eval")
    _register = optional_module("lm_eval.api.registry", extra="lm-eval").register_model

# lm-eval's names for a task's limit on new tokens, in its order of priority.
_LIMITS = "max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"


@_register("mdlm")
class Harness(_LM):
    """The lm-eval model. It takes `--model_args checkpoint=RUN,sampler=less,draws=16`.

    Arguments that the constructor does not name are passed to the sampler.
    """

    default_mesh: ClassVar[Devices] = None  # `main` sets it from --config.mesh.*.

    def __init__(
        self,
        checkpoint: str = "",
        sampler: str | None = None,
        *,
        step: Step = None,
        mesh: Devices = None,
        dtype: str | None = None,
        quantize: str | None = None,
        drafter: str | None = None,
        max_tokens: int | None = None,
        max_new_tokens: int | None = None,  # Another name for `max_tokens`.
        chat_template_kwargs: Mapping[str, Any] | str | None = None,
        draws: int = 16,
        seed: int = 0,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,  # lm-eval passes these two to every model.
        device: str | None = None,
        trust_remote_code: bool = False,  # Ignored: a model's own code is never run.
        **settings: Any,
    ) -> None:
        super().__init__()
        if not checkpoint or not str(batch_size).isdecimal():
            raise InputError(
                "give --model_args checkpoint=RUN, and a --batch_size that is a number"
            )
        limit = max_new_tokens if max_tokens is None else max_tokens
        if limit is not None and not (type(limit) is int and limit > 0):
            raise InputError(f"the limit on new tokens is {limit!r}; set it to 1 or more")
        if jax.process_count() > 1:
            # Every process runs every request. lm-eval reports only where this variable is 0.
            os.environ["LOCAL_RANK"] = str(jax.process_index())
        mesh = self.default_mesh if mesh is None else mesh
        model = load(
            checkpoint, step=step, mesh=mesh, dtype=dtype, quantize=quantize, drafter=drafter
        )
        tokenizer = chat.with_template(model.tokenizer, arguments=chat_template_kwargs)
        self._model = dataclasses.replace(model, tokenizer=tokenizer)
        self._spec, self._settings = sampler, settings
        self._sampler = make_sampler(self._model, sampler, settings)
        self._max_tokens, self._chat = limit, False
        self._options: dict[str, Any] = {
            "draws": draws,
            "seed": seed,
            "batch_size": int(batch_size),
        }
        self._costs: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)

    @property
    def tokenizer_name(self) -> str:
        """lm-eval caches rendered chats under this name."""
        arguments = self._model.tokenizer.chat_template_kwargs.items()
        parts = self._model.origin["path"], *(f"{name}={value}" for name, value in arguments)
        return ",".join(parts).replace("/", "__")

    def set_cache_hook(self, cache_hook: Any) -> None:
        if jax.process_count() > 1:  # Caches that differ would make the job hang.
            raise InputError("several processes cannot share --use_cache; leave it out")
        super().set_cache_hook(cache_hook)

    def chat_template(self, chat_template: bool | str = False) -> str:
        return self._model.tokenizer.chat_template if chat_template else ""

    def apply_chat_template(
        self, chat_history: Messages, add_generation_prompt: bool = True
    ) -> str:
        self._chat, tokenizer = True, self._model.tokenizer
        if add_generation_prompt:
            return chat.render(tokenizer, chat_history)
        return chat.render(tokenizer, chat_history[:-1]) + chat_history[-1]["content"]

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval adds this to its report's `config`."""
        mesh = mesh_of(self._model.denoiser)
        about = {"checkpoint": self._model.origin, "mesh": mesh and dict(mesh.shape)}
        return {"mdlm": {**about, **self._sampler.describe(), "costs": dict(self._costs)}}

    def loglikelihood(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = []
        for context, text in (request.args for request in requests):
            # As in lm-eval's models, both are encoded together and trailing spaces join the answer.
            prompt, whole = self._encode(context.rstrip()), self._encode(context + text)
            answer = whole[len(prompt) :] if context.strip() else self._literal(context + text)
            pairs.append(Pair([*prompt, *answer], len(prompt)))
        return [
            (-each.nats, each.greedy) for each in self._scores(pairs, "loglikelihood", disable_tqdm)
        ]

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        """Scores whole texts. One that exceeds the model's length is cut into separate rows."""
        start, results = self._model.tokenizer.encode_prompt(""), []
        room = longest_pair(self._model) - len(start)
        for request in progress(requests, disable=disable_tqdm):
            ids = self._literal(request.args[0])
            pairs = [Pair(start + ids[i : i + room], len(start)) for i in range(0, len(ids), room)]
            results.append(-sum(each.nats for each in self._scores(pairs, "rolling", True)))
        return results

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        groups, texts = collections.defaultdict(list), {}
        for index, request in enumerate(requests):
            groups[repr(request.args[1])].append(index)
        # All prompts are checked before the first is run.
        jobs = [
            (members, self._job([requests[i].args for i in members])) for members in groups.values()
        ]
        with progress(total=len(requests), disable=disable_tqdm) as bar:
            for members, batches in jobs:
                results = (result for batch in batches for result in batch.generations)
                for index, result in zip(members, results, strict=True):
                    texts[index] = result.text
                    self.cache_hook.add_partial("generate_until", requests[index].args, result.text)
                    self._count("generate_until", result)
                    bar.update()
        self._report("generate_until")
        return [texts[index] for index in range(len(requests))]

    def _job(self, requests: Sequence[Any]) -> Iterator[TimedBatch]:
        """Prepares requests that share the task's settings, which `--model_args` overrides."""
        wishes = requests[0][1]
        drawn = {key: wishes[key] for key in ("temperature", "top_p", "top_k") if key in wishes}
        drawn = drawn if wishes.get("do_sample", drawn.get("temperature")) else {"temperature": 0.0}
        sampler = make_sampler(self._model, self._spec, drawn | self._settings)
        until = wishes.get("until") or ()
        stop = [until] if isinstance(until, str) else list(filter(None, until))
        limit, about = next(filter(None, map(wishes.get, _LIMITS)), 256), self._model.description
        templates = []
        for text, _ in requests:
            ids = self._encode(text)
            room = longest_row(about) - len(missing_opening(about, ids)) - len(ids)
            if 0 < room < limit and not self._max_tokens:
                say_once(f"Some answers get fewer than {limit} tokens, to fit the model's length.")
            templates.append(continuation(about, text, ids, self._max_tokens or min(limit, room)))
        decoder = make_decoder(self._model, sampler, stop, self._options["seed"])
        return decoder.batches(templates, self._options["batch_size"])

    def _literal(self, text: str) -> list[int]:
        return self._model.tokenizer.encode(text)

    def _encode(self, text: str) -> list[int]:
        tokenizer = self._model.tokenizer
        return chat.encode(tokenizer, text) if self._chat else tokenizer.encode_prompt(text)

    def _scores(self, pairs: Sequence[Pair], kind: str, quiet: bool) -> list[Continuation]:
        size, scores = 16 * self._options["batch_size"], []
        for start in progress(range(0, len(pairs), size), disable=quiet):
            part = pairs[start : start + size]
            scores += score_continuations(
                self._model, part, greedy=kind != "rolling", **self._options
            )
        for score in scores:
            self._count(kind, score)
        if not quiet:
            self._report(kind)
        return scores

    def _count(self, kind: str, result: Any) -> None:
        self._costs[kind].update(rows=1, passes=result.passes, positions=result.positions)

    def _report(self, kind: str) -> None:
        costs = self._costs[kind]
        print(
            f"{kind}: {costs['passes'] / max(costs['rows'], 1):.1f} passes a request",
            file=sys.stderr,
        )


@one_line_errors()
def main() -> None:
    """Sets up the processes and mesh from their flags, and passes all other flags to lm-eval."""
    parser = Parser(add_help=False)
    add_job_flags(parser)
    mesh_fields = [f"mesh.{field}" for field in base.get_config().mesh]
    for field in mesh_fields:
        parser.add_argument(f"--config.{field}", dest=field)
    flags, sys.argv[1:] = parser.parse_known_args()
    overrides = {field: value for field in mesh_fields if (value := getattr(flags, field))}
    with job_on_mesh(flags, overrides):
        Harness.default_mesh = flags.mesh
        optional_module("lm_eval.__main__", extra="lm-eval").cli_evaluate()
