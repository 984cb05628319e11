"""The bodies of responses, after OpenAI's schema."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from mdlm.inference.results import Generation
from mdlm.serving.limits import Refusal

Json = dict[str, Any]
_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error"}


def error_body(refusal: Refusal) -> Json:
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    fields = {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}
    return {"error": fields}


def usage(prompt_tokens: int, generations: Sequence[Generation]) -> Json:
    written = sum(each.tokens for each in generations)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": written,
        "total_tokens": prompt_tokens + written,
        "passes": sum(each.passes for each in generations),
    }


def _finish_reason(generation: Generation) -> str:
    return "stop" if generation.finish in ("stop", "filled") else "length"


class Reply:
    """Builds the response to one request, or the chunks of its stream."""

    def __init__(self, model: str, chat: bool) -> None:
        self._chat, name = chat, f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    def whole(self, generations: Sequence[Generation], usage: Json) -> Json:
        def choice(index: int, generation: Generation) -> Json:
            message = {"role": "assistant", "content": generation.text, "refusal": None}
            said: Json = {"message": message} if self._chat else {"text": generation.text}
            return _choice(index, said, _finish_reason(generation))

        kind = "chat.completion" if self._chat else "text_completion"
        choices = [choice(*pair) for pair in enumerate(generations)]
        return {**self._head, "object": kind, "choices": choices, "usage": usage}

    def piece(self, index: int, text: str, ended: Generation | None = None, **extra: Any) -> Json:
        delta = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        said: Json = {"delta": delta | {"content": text}} if self._chat else {"text": text}
        return self.chunk([_choice(index, said, _finish_reason(ended) if ended else None) | extra])

    def chunk(self, choices: list[Json], usage: Json | None = None) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": usage}


def _choice(index: int, said: Json, finish_reason: str | None) -> Json:
    return {"index": index, **said, "logprobs": None, "finish_reason": finish_reason}
