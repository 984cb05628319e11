"""What one request, and all of them together, may ask of the server."""

from typing import NamedTuple


class Limits(NamedTuple):
    batch_size: int = 16  # The completions that are decoded at once.
    max_queue: int = 64  # Those that wait for a place.
    max_prompt_tokens: int = 4096
    max_tokens: int = 1024
    body_bytes: int = 2**20
    schema_bytes: int = 2**14
    stop_bytes: int = 256  # Of all the stop strings of a request.
    gap_tokens: int = 64  # Before a `suffix`. Every length up to the gap's is tried.
    variants: int = 32  # The samplers and constraints that need programs of their own.


class Refusal(Exception):
    """An answer with an error status, in the terms of OpenAI's error body."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
