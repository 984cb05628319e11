"""What a `LanguageModel` returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
    """The output for one prompt, with its cost.

    Args:
        text: The continuation. For a puzzle, an infill or a draft, it is the whole completed text.
        finish: Why decoding ended: "stop" (EOS or a stop), "length" (the token limit), "filled"
            (a whole text is complete), or "step_cap" (the limit on decoding steps).
        passes: The number of forward passes that this row needed.
        positions: The number of token positions computed in those passes.
        tokens: The number of tokens written, up to and including a stop.
    """

    prompt: str
    text: str
    finish: str
    passes: int
    positions: int
    tokens: int

    def to_json(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a dict that includes the input's `fields`. A clash is named `input_NAME`."""
        result = dataclasses.asdict(self)
        for name, value in fields.items():
            key = name
            while key in result or (key != name and key in fields):
                key = f"input_{key}"
            result[key] = value
        return result
