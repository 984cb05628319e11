"""What a `LanguageModel` returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float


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
        token_ids: Those tokens, from left to right.
        log_probs: Each one's log-probability on the step that wrote it, before temperature.
        steps: That step, counted from 0. Both are None for a token that no step changed.
    """

    prompt: str
    text: str
    finish: str
    passes: int
    positions: int
    tokens: int
    # These are neither shown, compared nor written to files.
    token_ids: tuple[int, ...] = dataclasses.field(default=(), repr=False, compare=False)
    log_probs: tuple[float | None, ...] = dataclasses.field(default=(), repr=False, compare=False)
    steps: tuple[int | None, ...] = dataclasses.field(default=(), repr=False, compare=False)

    def to_json(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a dict that includes the input's `fields`. A clash is named `input_NAME`."""
        result = {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.repr}
        for name, value in fields.items():
            key = name
            while key in result or (key != name and key in fields):
                key = f"input_{key}"
            result[key] = value
        return result


class Outputs(NamedTuple):
    """The result of `LanguageModel.forward`."""

    logits: Float[np.ndarray, "B L V"]
    hidden: Float[np.ndarray, "B L D"]  # The last layer's output, after the final norm.
    present: Bool[np.ndarray, "B L"]  # False at the padding after a shorter row.


class Likelihood(NamedTuple):
    """The result of `LanguageModel.log_likelihood` for one text."""

    log_prob: float  # In nats, summed over the tokens.
    exact: bool  # If False, `log_prob` is a Monte Carlo estimate of a lower bound (the ELBO).
    tokens: int
