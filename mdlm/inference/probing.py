"""Runs a model on given token ids, and returns its logits and hidden states."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from mdlm.core.errors import InputError
from mdlm.core.sizes import round_up
from mdlm.data.rows import Batch
from mdlm.inference.results import Outputs
from mdlm.model.logits import Logits
from mdlm.model.transformer import Transformer
from mdlm.objectives.block import clean_pass
from mdlm.parallel.placement import fitting_rows, gathered, spread


def forward(model: Transformer, rows: Sequence[Sequence[int]], longest: int) -> Outputs:
    """Pads the rows on the right, and runs them as one batch."""
    length = max(map(len, rows))
    if length > longest:
        raise InputError(f"ids has a row of {length} tokens; shorten it to the model's {longest}")
    tokens = np.full((fitting_rows(len(rows), model.mesh), min(round_up(length), longest)), -1)
    for padded, row in zip(tokens, rows, strict=False):
        padded[: len(row)] = row
    batch = Batch.of(tokens)
    outputs = (*gathered(_forward(model, spread(batch, model.mesh))), batch.present)
    return Outputs(*(x[: len(rows), :length] for x in outputs))


@jax.jit
def _forward(model: Transformer, batch: Batch) -> tuple[Float[Array, "B L _"], Array]:
    query = batch.query(batch.tokens)
    if model.noise != "none":
        outputs = Logits.of(clean_pass(model, batch).denoiser, query)
        return outputs.whole(), model.norm(outputs.hidden).astype("float32")
    outputs, _ = model.encode_deferred(query)
    # The model never predicts the mask, so one that ends the vocabulary gets no column.
    size = model.config.vocab_size - (model.mask_id == model.config.vocab_size - 1)
    return outputs.whole()[..., :size], model.norm(outputs.hidden).astype("float32")
