"""How weights are stored for sampling: one array per layer, transposed, or quantised."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from mdlm.model import native
from mdlm.model.config import NARROW, ModelConfig
from mdlm.model.int8 import QuantizedTable, quantized
from mdlm.model.params import stacked
from mdlm.model.stacks import TransposedKernel, UnstackedLayers, held

_TRANSPOSED_FROM = 512  # The model width from which XLA gains by a transposed kernel.


class Storage(NamedTuple):
    """Converts a model's weights, or their shapes, one at a time."""

    config: ModelConfig
    quantize: bool = False

    def by_layer(self, name: str) -> bool:
        """Returns whether a weight is stored as one array per layer.

        On a CPU, slicing a layer out of a stack copies it, which takes most of the time of a short
        pass. For narrow layers, the copies cost less than compiling each layer would.
        """
        config = self.config
        return stacked(name) and config.on_one_cpu and (config.unroll or config.width > NARROW)

    def of_layers(self, name: str, layers: Iterable[Any]) -> UnstackedLayers:
        return UnstackedLayers(self.of_array(name, x) for x in layers)

    def of_array(self, name: str, x: Any) -> Any:
        """Converts a layer's weight, or a whole one that is not stored `by_layer`."""
        config, kernel = self.config, name == "head" or name.endswith(".kernel")
        if self.quantize and name == "embedding" and config.tied:
            return QuantizedTable(x := held(x, False), quantized(x, transposed=True))
        natively = config.native_kernels and native.available()
        flip = kernel and config.on_one_cpu and (natively or config.width >= _TRANSPOSED_FROM)
        x = held(x, flip)
        if not (self.quantize and kernel):
            return x
        return (
            quantized(x.matrix, transposed=True)
            if isinstance(x, TransposedKernel)
            else quantized(x)
        )


def for_sampling(
    config: ModelConfig, params: dict[str, Any], quantize: bool = False
) -> dict[str, Any]:
    """Converts the weights or their shapes. Empties `params`, so that none is in memory twice."""
    storage = Storage(config, quantize)

    def converted(name: str, x: Any) -> Any:
        if not storage.by_layer(name):
            return storage.of_array(name, x)
        abstract = isinstance(x, jax.ShapeDtypeStruct)
        return storage.of_layers(
            name, [x.update(shape=x.shape[1:])] * x.shape[0] if abstract else x
        )

    return {name: converted(name, params.pop(name)) for name in [*params]}
