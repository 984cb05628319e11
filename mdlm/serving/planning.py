"""Turns a request into completions, and refuses what is beyond the limits."""

import dataclasses
import json
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mdlm.core.errors import InputError, suggest
from mdlm.inference import prompts
from mdlm.inference.control.request import Controls
from mdlm.inference.decoding import Decoder
from mdlm.inference.generation import as_records, default_sampler, make_decoder, make_sampler
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.per_prompt import PerPrompt
from mdlm.inference.prompts import Template
from mdlm.inference.samplers import Spec, is_built_in
from mdlm.inference.templates import longest_row, make_templates
from mdlm.sampling import Sampler, rules
from mdlm.serving.completion import Completion
from mdlm.serving.limits import Limits, Refusal
from mdlm.serving.requests import Body, TextBody

_PER_ROW = {"temperature": 0.0, "top_p": 1.0}  # With the values that the shared sampler keeps.
_USUAL_PROMPTS = 1, 1024  # The prompts' tokens in the shapes that compile at the start.


class Planner:
    """`spec` and `settings` make the sampler of the requests that name none."""

    def __init__(
        self, model: LanguageModel, limits: Limits, spec: Spec, settings: Mapping[str, Any]
    ) -> None:
        self.model, self.limits, self._about = model, limits, model.description
        self.sampler_name = spec or default_sampler(model)
        self._default = make_sampler(model, spec, settings)

    def samplers(self) -> list[str]:
        """Returns the built-in samplers that suit the model."""

        def suits(name: str) -> bool:
            try:
                return bool(self._named(name, {}))
            except (InputError, Refusal):
                return False

        return [*filter(suits, ["auto", *rules.names()])]

    def usual(self) -> list[Completion]:
        """Returns completions in the shapes that most requests have."""
        about, word = self._about, self.model.tokenizer.encode_prompt("a")[-1]
        if about.task.fills_blanks:
            return self.completions(TextBody(prompt=about.task.empty_prompt))
        longest = min(self.limits.max_prompt_tokens, longest_row(about) - 1)
        sizes = _USUAL_PROMPTS if self._default.caches_exactly(self.model.denoiser) else [1]
        return self.completions(TextBody(prompt=[[word] * min(size, longest) for size in sizes]))

    def completions(self, body: Body) -> list[Completion]:
        """Returns `n` completions for each prompt."""
        if body.trace and (not body.stream or body.n * len(body.prompts) > 1):
            raise Refusal(400, "a trace streams one completion; set `stream`, and not `n`", "trace")
        if body.trace and isinstance(body, TextBody) and body.suffix:
            raise Refusal(400, "the gap before a suffix has no trace; leave one out", "trace")
        decoder = self._decoder(body)
        templates = [each for each in self._templates(body) for _ in range(body.n)]
        decoder.controls.check(decoder.sampler, templates[0], decoder.stop)
        if body.trace or templates[0].free:  # These do not join a batch.
            (job,) = decoder.jobs(templates[:1], decoder.rows(templates, 1))
            seeds = enumerate(templates, decoder.seed)
            return [
                Completion(dataclasses.replace(decoder, seed=seed), template, job, body.trace)
                for seed, template in seeds
            ]
        sampler, rows = decoder.sampler, decoder.rows(templates, 1)
        own = {name: np.array([getattr(sampler.draw, name)], np.float32) for name in _PER_ROW}
        shared = dataclasses.replace(
            decoder,
            sampler=sampler.updated(**_PER_ROW),
            per_prompt=PerPrompt(settings=own),
            # A sampler that revises must end at the stop, or it might take the stop back.
            stop=decoder.stop if sampler.revises or not templates[0].continues else (),
        )
        jobs = (next(shared.jobs(templates[: i + 1], rows, i)) for i in range(len(templates)))
        return [Completion(decoder, *pair) for pair in zip(templates, jobs, strict=True)]

    def _decoder(self, body: Body) -> Decoder:
        limits, schema = self.limits, body.json_schema
        _at_most(len("".join(body.stops).encode()), limits.stop_bytes, "bytes", "stop")
        _at_most(len(json.dumps(schema)), limits.schema_bytes, "bytes", "response_format")
        biases: Any = {int(token): bias for token, bias in body.logit_bias.items()}
        controls = Controls(json_schema=schema, logit_bias=biases)
        seed = secrets.randbits(32) if body.seed is None else body.seed
        decoder = make_decoder(self.model, self._sampler(body), body.stops, seed, controls)
        return dataclasses.replace(decoder, few_shapes=True)

    def _sampler(self, body: Body) -> Sampler:
        settings: dict[str, Any] = dict(body.sampler_settings)
        for name, value in settings.items():  # A whole number may set a shape or count passes.
            if not isinstance(value, str) and value > self.limits.max_tokens:
                fix = f"use {self.limits.max_tokens} or less"
                raise Refusal(400, f"{name:.60} is {value}; {fix}", "sampler_settings")
        settings |= {name: x for name in _PER_ROW if (x := getattr(body, name)) is not None}
        if body.sampler and body.sampler != self.sampler_name:
            return self._named(body.sampler, settings)
        values = self._default.settings()
        shared = {name: values[name] for name in Sampler.setting_names([])}
        try:  # The rules are reused, since a user's would be new classes if they were loaded again.
            sampler = Sampler.of(*self._default.rules[2:], **shared | settings)
            sampler.check(self.model.denoiser)
        except ValueError as error:
            raise Refusal(400, str(error), "sampler_settings") from None
        return sampler

    def _named(self, name: str, settings: Mapping[str, Any]) -> Sampler:
        auto = self.model.auto
        spec = auto["sampler"] if name == "auto" and auto else name
        if spec != "auto" and not is_built_in(spec):
            fix = suggest(name, rules.names(), "see /v1/models")
            raise Refusal(400, f"{name!r} is not a built-in sampler; {fix}", "sampler")
        return make_sampler(self.model, name, settings)

    def _templates(self, body: Body) -> Iterator[Template]:
        about, limits, suffix = self._about, self.limits, getattr(body, "suffix", "")
        most = body.max_completion_tokens or body.max_tokens
        if body.max_tokens not in (None, most):
            raise Refusal(400, "the two token limits differ; give one", "max_completion_tokens")
        _at_most(
            most or 0, limits.gap_tokens if suffix else limits.max_tokens, "tokens", "max_tokens"
        )
        for record in as_records(body.prompts, about.tokenizer, "prompts"):
            if suffix and (record.ids or about.task.fills_blanks):
                raise Refusal(400, "a suffix follows a prompt of text; leave it out", "suffix")
            if suffix:
                texts = record.prompt, suffix
                made = prompts.middle_template(*texts, about.tokenizer, longest_row(about), most)
            else:
                (made,) = make_templates(about, [record], max_tokens=most)
            if made.continues and made.editable > limits.max_tokens:
                (made,) = make_templates(about, [record], max_tokens=limits.max_tokens)
            if (size := len(made.tokens) - made.editable) > limits.max_prompt_tokens:
                cause = f"the prompt has {size} tokens, and the limit is {limits.max_prompt_tokens}"
                raise Refusal(400, f"{cause}; shorten it", code="context_length_exceeded")
            yield made


def _at_most(size: int, limit: int, unit: str, param: str) -> None:
    if size > limit:
        raise Refusal(400, f"`{param}` takes {size} {unit}; use {limit} or fewer", param)
